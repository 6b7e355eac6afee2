"""The release number, which the package metadata reads from here."""

VERSION = "0.1.0"
