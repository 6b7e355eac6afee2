"""What the command asks to have served, in a form that can be sent to another process."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from fucina.llm.runtime.loading import LoadSettings
from fucina.llm.runtime.requests import Options
from fucina.llm.server.catalogue import catalogue
from fucina.llm.server.service import Service
from fucina.llm.sources import Folder, GgufPath, locate
from fucina.llm.sources.location import lasting_name


@dataclass(frozen=True)
class Plan:
    sources: list[str]
    settings: LoadSettings
    unload_after: float | None
    defaults: Options
    template_arguments: dict[str, Any]

    def service(self, mark: str = "") -> Service:
        models = catalogue(self.sources, self.settings, self.unload_after)
        return Service(models, self.defaults, self.template_arguments, mark)

    def portable(self) -> Self:
        """Return one that means the same in any working folder."""
        draft = self.settings.draft
        settings = replace(self.settings, draft=draft and lasting_name(draft))
        return replace(self, sources=list(map(lasting_name, self.sources)), settings=settings)

    def paths(self) -> list[Path]:
        """Return the files and folders of the models that it names."""
        places = map(locate, filter(None, (*self.sources, self.settings.draft)))
        return [place.path for place in places if isinstance(place, Folder | GgufPath)]
