"""How the screen looks and which findings show: the saved choice, which flags override."""

import contextlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from nvtop_py.core.errors import UserError
from nvtop_py.core.files import decoded, open_private
from nvtop_py.core.wording import output_has_unicode

MAX_FILE_BYTES = 64 * 1024
CHOICES = {
    "theme": ("dark", "light"),
    "colors": ("full", "colorblind", "16", "none"),
    "glyphs": ("unicode", "ascii"),
}


class Theme(NamedTuple):
    theme: str = "dark"
    colors: str = "full"
    glyphs: str = "unicode"


class ScreenSettings(NamedTuple):
    theme: Theme = Theme()
    readonly: bool = False
    stall_s: float | None = None


class FindingSettings(NamedTuple):
    warn_at_pct: float = 15.0  # the loss from which a finding about a job is a warning
    muted: tuple[str, ...] = ()


def warn_at_pct(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(text.removesuffix("%"))) <= 100:
            return value
    raise ValueError(f"'{text}' is not a percentage from 0 to 100")


def finding_ids(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


_PARSERS: dict[str, Callable[[str], object]] = {"warn-at": warn_at_pct, "mute": finding_ids}
_in_force = ContextVar("finding settings", default=FindingSettings())  # noqa: B039


def finding_settings() -> FindingSettings:
    return _in_force.get()


@contextlib.contextmanager
def judging_by(settings: FindingSettings) -> Iterator[None]:
    """They hold for all sessions of this thread. A script's other threads may call the API with their own."""
    token = _in_force.set(settings)
    try:
        yield
    finally:
        _in_force.reset(token)


def settings_path() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME", "")
    return Path(
        folder if os.path.isabs(folder) else os.path.expanduser("~/.config"), "nvtop-py/settings.conf"
    )


def _lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; fix or remove it") from None
    if len(data) > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than {MAX_FILE_BYTES >> 10} KiB; fix or remove it")
    return decoded(data).splitlines()


def _assignment(line: str) -> tuple[str, str]:
    name, _, value = line.partition("#")[0].lower().partition("=")
    return name.strip(), value.strip().strip("\"'")


def saved_settings(path: Path) -> dict[str, str]:
    """Reads the `name = value` lines of a settings file."""
    settings = {}
    for number, line in enumerate(_lines(path), 1):
        name, value = _assignment(line)
        if not name and not value:
            continue
        if name in _PARSERS:
            try:
                _PARSERS[name](value)
            except ValueError as error:
                raise UserError(f"{path}:{number}: {name}: {error}") from None
        elif name not in CHOICES:
            names = ", ".join([*CHOICES, *_PARSERS])
            raise UserError(f"{path}:{number}: expected 'name = value', a name being {names}")
        elif value not in CHOICES[name]:
            raise UserError(f"{path}:{number}: {name} is one of {', '.join(CHOICES[name])}, not '{value}'")
        settings[name] = value
    return settings


def save_setting(path: Path, name: str, value: str) -> None:
    """Changes one line, and keeps the user's other lines and comments."""
    lines = [line for line in _lines(path) if _assignment(line)[0] != name]
    path = path.resolve()  # a link into the user's dotfiles stays a link
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "w", encoding="utf-8", opener=open_private) as file:
            file.writelines(f"{line}\n" for line in [*lines, f"{name} = {value}"])
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise UserError(f"cannot save {path}: {error.strerror}") from None


def chosen_theme(flags: dict[str, str | None], saved: bool = True) -> Theme:
    terminal = os.environ.get("TERM", "")
    basic = terminal in ("linux", "ansi") or terminal.startswith("vt") or terminal.endswith("-16color")
    in_file = saved_settings(settings_path()) if saved else {}
    return Theme(
        **{
            **({"colors": "16"} if basic else {}),
            **{name: value for name, value in in_file.items() if name in CHOICES},
            **({"colors": "none"} if os.environ.get("NO_COLOR") else {}),
            **({} if output_has_unicode() else {"glyphs": "ascii"}),
            **{name: value for name, value in flags.items() if value},
        }
    )
