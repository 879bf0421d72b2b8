"""Brings what a framework saves on the main worker's machine to the head."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wrapt

from paceline.api.home import bring_home
from paceline.api.run import Run
from paceline.torch_internals import SavedFile

_PRETRAINED = {
    "transformers.modeling_utils": "PreTrainedModel",
    "transformers.tokenization_utils_base": "PreTrainedTokenizerBase",
    "transformers.processing_utils": "ProcessorMixin",
    "peft.peft_model": "PeftModel",
}


class Results:
    def __init__(self, run: Run) -> None:
        self._run, self._process = run, os.getpid()
        self._folders: set[Path] = set()
        self._files: set[Path] = set()  # outside those

    def bring(self, saved: object) -> None:
        """A folder or a file. Anything else is ignored, such as a buffer or a URL."""
        worker = self._run._worker
        is_away = worker.recovery and worker.recovery.remote_store
        is_main = worker.session.is_main and os.getpid() == self._process
        if not (is_away and is_main and isinstance(saved, str | Path) and os.path.exists(saved)):
            return
        path = Path(os.path.abspath(saved))
        (self._folders if path.is_dir() else self._files).add(path)
        if around := [each for each in self._folders if path.is_relative_to(each)]:
            bring_home(self._run, min(around))
        else:
            beside = [each for each in self._files if each.parent == path.parent and each.exists()]
            bring_home(self._run, path.parent, [each.name for each in beside])

    def follow(self, owner: object, name: str, keyword: str = "", place: int = 0) -> None:
        """For the rest of the script, bring the path that this function is given, if any, and what
        is new in the folders so far."""

        def save(function: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if path := keyword and (args[place] if len(args) > place else kwargs.get(keyword)):
                self.bring(path)
            else:
                for folder in sorted(self._folders):
                    self.bring(folder)
            return result

        wrapt.wrap_function_wrapper(owner, name, save)

    def follow_pretrained(self) -> None:
        for module, kind in _PRETRAINED.items():
            if module in sys.modules:
                self.follow(module, f"{kind}.save_pretrained", "save_directory")

    def follow_all(self) -> None:
        """Once training has ended, and no worker waits for a copy."""
        self.follow_pretrained()

        def close(function: Callable[..., Any], writer: Any, args: Any, kwargs: Any) -> None:
            function(*args, **kwargs)
            self.bring(writer.name)

        # Not `torch.save` itself, which `torch.save(train(), path)` has looked up long before.
        wrapt.wrap_function_wrapper(SavedFile, "__exit__", close)
