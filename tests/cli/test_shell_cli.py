"""`hutch shell`, with a pseudo-terminal where the person would be."""

import os
import select
import signal
import subprocess
import sys
import termios

import pytest

from hutch.testing._expect import WAIT_TIMEOUT

pytestmark = pytest.mark.usefixtures("native")

COMMAND = [sys.executable, "-m", "hutch", "shell"]
TAKE_TERMINAL = "import os, sys; os.login_tty(os.dup(0)); os.execv(sys.argv[1], sys.argv[1:])"


class Person:
    def __init__(self, *flags):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.master, (30, 100))
        self.modes = termios.tcgetattr(self.slave)
        launch = [sys.executable, "-c", TAKE_TERMINAL, *COMMAND, *flags]
        self.process = subprocess.Popen(launch, stdin=self.slave)
        self.screen = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)

    def sees(self, text):
        while text.encode() not in self.screen:
            assert select.select([self.master], [], [], WAIT_TIMEOUT)[0], self.screen
            self.screen += os.read(self.master, 4096)
        self.screen = self.screen.partition(text.encode())[2]

    def types(self, keys):
        os.write(self.master, keys.encode())

    def is_left_with(self, status):
        assert self.process.wait(WAIT_TIMEOUT) == status
        assert termios.tcgetattr(self.slave) == self.modes


def test_keys_and_window_size_reach_the_shell_and_its_code_comes_back():
    with Person() as person:
        person.sees("hutch:")
        person.types("stty size\r")
        person.sees("30 100")
        person.types(
            "sh -c 'trap \"stty size\" WINCH; echo $((6 * 7)); while :; do sleep .1; done'\r"
        )
        person.sees("42")
        termios.tcsetwinsize(person.master, (40, 90))
        person.sees("40 90")
        person.types("\x03")
        person.sees("hutch:")
        person.types("exit 7\r")
        person.is_left_with(7)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_restores_the_terminal(number):
    with Person() as person:
        person.sees("hutch:")
        assert termios.tcgetattr(person.slave) != person.modes
        person.process.send_signal(number)
        person.is_left_with(128 + number)


def test_a_given_timeout_ends_the_session():
    with Person("--timeout", "0.5") as person:
        person.sees("timed out after 0.5 s")
        person.is_left_with(124)


def test_a_preset_does_not_end_a_session_for_its_output():
    with Person("--policy", "strict") as person:
        person.types("seq 50000; exit 3\r")
        person.sees("\n50000")
        person.is_left_with(3)


def test_a_full_screen_program_works_and_leaves_the_terminal_as_it_was():
    code = (
        "import curses, time; s = curses.initscr(); s.keypad(True); curses.cbreak(); "
        "curses.mousemask(-1); s.box(); s.addstr(5, 5, 'press'); "
        "s.addstr(6, 5, curses.keyname(s.getch())); s.refresh(); time.sleep(600)"
    )
    with Person("--env", "TERM=xterm", "--env", f"CODE={code}") as person:
        person.types('python -c "$CODE"\r')
        for sequence in ("\x1b[?1049h", "\x1b[?1h\x1b=", "\x1b[?1000h", "\x1b(0", "press"):
            person.sees(sequence)
        person.types("\x1bOA")
        person.sees("KEY_UP")
        person.process.terminate()
        for sequence in ("\x1b[?1049l", "\x1b[?1l", "\x1b>", "\x1b[?1000l"):
            person.sees(sequence)
        person.is_left_with(143)


def test_the_clipboard_is_out_of_reach():
    with Person() as person:
        person.types(r"printf '<\033]52;c;eA==\007\033[21t\005>'; exit 3" "\r")
        person.sees("<>")
        person.is_left_with(3)


def test_a_late_answer_of_the_terminal_is_not_left_for_the_callers_shell(monkeypatch):
    patient = "from hutch._cli import main, shell; shell._TIME_TO_ANSWER = 600; main()"
    monkeypatch.setitem(globals(), "COMMAND", [sys.executable, "-c", patient, "shell"])
    with Person() as person:
        person.types(r"printf '\033[6n'; exit 3" "\r")
        person.sees("\x1b[6n")
        person.sees("\x1b[5n")
        person.types("\x1b[12;1R\x1b[0n")
        person.is_left_with(3)
        person.types("\r")
        assert os.read(person.slave, 100) == b"\n"


def test_input_that_is_no_terminal_is_run_as_a_script():
    script = "x=6\necho $((x * 7))\necho err >&2\nexit 3\n"
    done = subprocess.run(
        COMMAND, input=script, capture_output=True, text=True, timeout=WAIT_TIMEOUT
    )
    assert (done.returncode, done.stdout, done.stderr) == (3, "42\n", "err\n")
