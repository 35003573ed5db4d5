"""How a `native` template starts: in a root of its own, built from the view."""

from hutch._backends import view
from hutch._backends.native import diagnosis
from hutch._backends.warm.recipe import Recipe, Start
from hutch._model.operations import DEFAULT_WORKDIR

SCRATCH = ("/tmp", view.HOME)
DEFAULT_USER = (1000, 1000)


class NativeRecipe(Recipe):
    package = "hutch._linux.native"

    def start(self) -> Start:
        programs, user = self.programs, self.user or DEFAULT_USER
        folders = (DEFAULT_WORKDIR, *SCRATCH, view.LAYERS)
        root_view = view.build(self.files(), programs.links(), folders, user, self.host_network)
        env = programs.env(view.PROGRAM_LINKS, view.HOME) | dict(self.startup_env)
        return Start(
            {"view": root_view, "user": user, "argv": self._argv(view.PACKAGE_PARENT), "env": env},
            {"view": root_view, "scratch": SCRATCH},
        )

    def explain(self, failure: str) -> str:
        return diagnosis.explain(failure)
