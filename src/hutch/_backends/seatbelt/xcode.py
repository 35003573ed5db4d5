"""What /usr/bin/git, cc and make need. Each is a shim for the tool in the selected Xcode."""

import os

SELECTIONS = ("/var/select/developer_dir", "/var/db/xcode_select_link")
_UNLESS_SELECTED = ("/Applications/Xcode.app", "/Library/Developer/CommandLineTools")
_BESIDE_XCODE = (
    "/Library/Developer/PrivateFrameworks",
    "/Library/Preferences/com.apple.dt.Xcode.plist",  # says that the licence was accepted
)


def paths() -> list[str]:
    """The whole application, since its tools load frameworks from beside their own folder."""
    selected = [*SELECTIONS, *_callers_choice().values()]
    bundles = [os.path.realpath(path).removesuffix("/Contents/Developer") for path in selected]
    return [*_UNLESS_SELECTED, *_BESIDE_XCODE, *selected, *bundles]


def variables(tmpdir: str) -> dict[str, str]:
    """The user's own cache stays denied: it names the programs that these tools start."""
    return {"xcrun_db": f"{tmpdir}/xcrun_db"} | _callers_choice()


def _callers_choice() -> dict[str, str]:
    path = os.environ.get("DEVELOPER_DIR", "").rstrip("/")
    is_xcode = path.endswith((".app", ".app/Contents/Developer", "/CommandLineTools"))
    return {"DEVELOPER_DIR": path} if is_xcode and os.path.isabs(path) else {}
