"""The conformance checks over `hutch.Remote`: a part by default, and the rest with `-m slow`."""

import pytest
from support_conformance import CHECKS, run_check
from support_serve import NO_CEILING, TOKEN, serving

# One for each kind of frame, notification and operation.
BY_DEFAULT = {
    "large_stdin_comes_back_whole",
    "collect_returns_only_what_was_made_or_changed",
    "c_runs_and_a_compile_error_is_a_result",
    "a_memory_hog_is_ended_and_the_sandbox_survives",
    "a_slow_reader_slows_only_its_own_command",
    "a_spawned_process_can_be_signalled_or_killed",
    "cancelling_the_task_ends_the_command_and_not_the_sandbox",
    "closing_ends_commands_and_refuses_more",
    "file_names_stay_text",
    "files_can_be_made_moved_and_removed",
    "file_errors_are_the_built_in_ones",
    "a_write_is_whole_or_not_at_all",
    "a_half_read_file_holds_up_nothing",
    "paths_and_links_cannot_leave_the_workspace",
    "unread_input_does_not_reach_the_next_command",
    "shell_can_be_resized",
    "a_cell_can_be_cancelled_interrupted_and_restarted",
    "a_cell_out_of_memory_costs_the_state_but_not_the_files",
    "python_calls_host_functions_from_runs_commands_and_cells",
    "an_allowed_host_is_reached_and_another_is_refused_by_name",
    "an_exposed_port_carries_bytes_both_ways_until_the_sandbox_closes",
    "a_snapshot_and_a_fork_have_the_files_modes_times_and_links",
    "a_sparse_file_is_saved_and_forked_with_its_holes",
}
CASES = [
    pytest.param(check, marks=() if check.name in BY_DEFAULT else pytest.mark.slow, id=check.name)
    for check in CHECKS
]


@pytest.fixture(scope="module")
def server(native):
    with serving(*NO_CEILING, "--network", "host", "--concurrency", "8", token=TOKEN) as server:
        yield server


@pytest.mark.parametrize("check", CASES)
def test_remote(server, check):
    run_check(check, "remote", server.remote)


def test_the_names_here_are_those_of_checks():
    assert {check.name for check in CHECKS} >= BY_DEFAULT
