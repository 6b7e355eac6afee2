"""What both jobs need to run on Ray. Importing it does not import Ray."""
