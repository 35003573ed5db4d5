"""How a `native` template starts: in a root of its own, built from the view."""

from hutch._launch.forked import helpers
from hutch._launch.namespaces import diagnosis
from hutch._launch.programs import view
from hutch._launch.template_key import TemplateKey, TemplateStartup
from hutch._model.operations import DEFAULT_WORKDIR

SCRATCH = ("/tmp", view.HOME)
DEFAULT_USER = (1000, 1000)


class NativeTemplateKey(TemplateKey):
    backend = "native"

    def start(self) -> TemplateStartup:
        programs, user = self.programs, self.user or DEFAULT_USER
        folders = (DEFAULT_WORKDIR, *SCRATCH, view.LAYERS)
        root_view = view.build(self.files(), programs.links(), folders, user, self.host_network)
        env = programs.env(view.PROGRAM_LINKS, view.HOME) | dict(self.startup_env)
        return TemplateStartup(
            self._argv(view.PACKAGE_PARENT),
            env,
            {
                "type": "native_template",
                "preload": self.preload,
                "ready_modules": not helpers.caller_is_short_lived,
                "view": root_view,
                "scratch": SCRATCH,
            },
            {"view": root_view, "user": user},
        )

    def explain(self, failure: str) -> str:
        return diagnosis.explain(failure)
