"""Each protection, the test that must fail without it, and the edits that remove it.

Not here, because the namespaces around a test would not hold what they do, or would stop them:
`docker` and `gvisor`, `firejail`, `microvm`, and what only cgroup v2 has. `wasm` has none of these.
"""

from typing import NamedTuple


class Mutation(NamedTuple):
    protection: str
    test: str
    edits: tuple[tuple[str, str, str], ...]
    """A file below src/hutch, a text that it has once, and what to put there."""


def row(protection, test, *edits):
    return Mutation(protection, test, edits)


def drop(file, statement):
    return file, statement, "pass"


def cut(file, text):
    return file, text, ""


def never(file, condition):
    """Make the condition of an `if` false."""
    return file, f"if {condition}:", "if False:"


def show(path):
    return VIEW, '    "/nix/store",', f"    {path},"


def allow(names):
    """Have the default filter let these calls through."""
    return (
        SECCOMP,
        "return build(machine, _KERNEL_SURFACE,",
        (f"return build(machine, _KERNEL_SURFACE, {{{names!r}: ALLOW}},"),
    )


def unwatch(names):
    """Have `landlock`'s filter let these calls through."""
    last = "        _shared_memory(machine),"
    return CALLS, last, f"{last} {{{names!r}: ALLOW}},"


BROKER = "_guest/broker/native.py"
BWRAP = "_backends/bubblewrap/command.py"
CALLS = "_backends/landlock/syscall_rules.py"
CGROUP = "_os/cgroup.py"
CHILD = "_guest/server/child.py"
CONFINE = "_guest/confine/sequence.py"
DISARM = "_host_folders/git_guard/disarm.py"
DOWNLOAD = "_sandbox/files/download.py"
EXPORT = "_storage/workspace_archive.py"
FOLDERS = "_host_folders/resolve.py"
GAPS = "_launch/without_mounts.py"
LANDLOCK = "_guest/zygote/landlock.py"
MOUNTS = "_guest/confine/mounts.py"
PLAN = "_launch/namespaces/mount_plan.py"
RECIPE = "_launch/namespaces/namespaced_template.py"
RULES = "_os/landlock.py"
SECCOMP = "_launch/seccomp/filters.py"
SUPERVISOR = "_guest/supervisor/handlers.py"
TREE = "_launch/cgroups/cgroup_tree.py"
VIEW = "_launch/programs/view.py"

UNSEEN = "test_memory_that_is_resident_in_no_process_counts[native-ordinary]"
NAMESPACES = "test_every_namespace_is_new[own]"
PLANTED = "test_git_runs_nothing_that_the_code_planted[{}]"
MOUNT_FLAGS = "test_mounts_are_private_and_restricted[own-False]"
SUBMOUNTS = "test_host_submounts_are_restricted_and_later_ones_stay_out"
NO_PRIVILEGE = "test_the_code_is_not_root_and_has_no_privilege[own]"
NOBODY = "test_the_code_of_a_root_caller_is_nobody_on_the_host[None]"
INHERITED = "test_no_descriptor_variable_or_signal_setting_is_inherited[own-True]"
SURFACE = "test_needless_kernel_surface_is_closed"
ARGUMENTS = "test_needed_calls_are_closed_to_harmful_arguments"
TABLES = "test_other_tables_and_unknown_numbers_are_closed"
GUEST = "test_the_guest_is_out_of_reach"
UNSAFE_DOWNLOAD = "test_native[a_download_leaves_out_what_could_harm_the_host]"
UNSAFE_EXPORT = "test_export_leaves_out_what_is_unsafe_to_unpack"
CALLERS_FILES = "test_the_callers_files_keep_their_content_and_attributes[abi-own-True]"
CALLERS_PROCESSES = "test_the_callers_processes_are_out_of_reach"
CALLERS_SOCKETS = "test_the_callers_socket_files_are_out_of_reach"
TERMINALS = "test_the_code_has_terminals_of_its_own_and_not_the_callers[abi-own]"
REFUSED = "test_what_rules_on_paths_cannot_do_is_refused[abi-own]"
WRAPPED = "test_the_code_has_new_namespaces_the_filter_and_no_privilege"

ENVIRON = "dict(__import__('os').environ)"
NO_USER_NAMESPACE = (CONFINE, 'enter_user_namespace(_OWN_NAMESPACES | network, plan["user"])',
                     "unshare(_OWN_NAMESPACES | network)")  # fmt: skip
KEEP_CAPABILITIES = drop(CONFINE, 'capabilities.set_capabilities(plan["capabilities"])')

# fmt: off
SELF_CHECK = row(
    "a restriction that does not take effect is a setup error",
    "test_a_restriction_that_does_not_take_effect_is_a_setup_error[bounding-set]",
    never("_guest/confine/verify.py", "not holds"))

MUTATIONS = [
    SELF_CHECK,

    # Namespaces and mounts
    row("namespace: user", "test_sandboxes_share_no_namespace", NO_USER_NAMESPACE),
    row("namespace: mount", "test_sandboxes_share_no_namespace",
        drop(CONFINE, "namespaces.unshare(namespaces.MOUNT)"),
        drop(CONFINE, "_build_files(plan, trees, view)"),
        (CONFINE, "settings = _mask_proc()", "settings = os.open('/proc/sys', os.O_PATH)")),
    row("namespace: PID", "test_sandboxes_share_no_namespace",
        drop("_guest/zygote/native.py", "namespaces.unshare(namespaces.PID)")),
    row("namespace: network",
        "test_a_host_listener_is_reached_only_on_the_hosts_network[own-False-ECONNREFUSED]",
        (CONFINE, "else namespaces.NETWORK", "else 0")),
    row("namespace: IPC", NAMESPACES, cut(CONFINE, "namespaces.IPC | ")),
    row("namespace: UTS", NAMESPACES,
        cut(CONFINE, "namespaces.UTS | "), drop(CONFINE, '_socket.sethostname(plan["hostname"])')),
    row("namespace: cgroup", NAMESPACES, cut(CONFINE, " | namespaces.CGROUP")),
    row("setgroups is denied", "test_groups_cannot_be_dropped[own]",
        drop(BROKER, 'namespaces.write_setting(f"/proc/{pid}/setgroups", "deny")'),
        NO_USER_NAMESPACE),  # the kernel maps no group in that one until it is denied
    row("loopback is up", "test_loopback_is_up_and_alone[own]",
        drop(CONFINE, "namespaces.raise_loopback()")),
    row("mounts: private propagation", SUBMOUNTS, (MOUNTS, "0, _MS_PRIVATE, id", "0, 0, id")),
    row("mounts: the old root is detached", MOUNT_FLAGS, drop(MOUNTS, 'detach(".")'),
        NO_USER_NAMESPACE),  # which the kernel would refuse in such a root
    row("mounts: nosuid on new ones", MOUNT_FLAGS, cut(MOUNTS, " | NO_SUID")),
    row("mounts: nosuid on the host's", MOUNT_FLAGS, cut(MOUNTS, "NO_SUID | ")),
    row("mounts: nodev on the disk", MOUNT_FLAGS, (CONFINE, "mounts.NO_DEVICES", "0")),
    row("mounts: nodev on the host's", MOUNT_FLAGS, cut(BROKER, "mounts.NO_DEVICES | ")),
    row("mounts: submounts are read-only", SUBMOUNTS, cut(MOUNTS, " | _AT_RECURSIVE * below")),
    row("mounts: the root is read-only", MOUNT_FLAGS, drop(BROKER, "root.seal(new_root)")),
    row("mounts: a root with host folders is read-only",
        "test_mounts_are_private_and_restricted[own-True]", drop(CONFINE, "root.seal(own_root)")),
    row("mounts: the system is read-only", MOUNT_FLAGS,
        (VIEW, '"writable": False', '"writable": not as_owner')),
    row("mounts: `read` is read-only", "test_read_shows_a_private_folder_and_refuses_changes[own]",
        ("_launch/namespaces/namespaced_guest.py", '"writable": folder.writable', '"writable": True')),
    row("view: a generated /etc", "test_etc_names_none_of_the_hosts_users",
        (VIEW, '"ld.so.cache",', '"passwd",')),
    row("view: no home folder", "test_the_home_folder_is_out_of_sight", show('os.environ["HOME"]')),
    row("view: no working directory", "test_the_callers_folders_are_out_of_sight[own]",
        show("os.getcwd()")),
    row("view: no host socket", "test_native[the_hosts_listeners_are_out_of_reach]",
        show('os.environ["TMPDIR"]')),
    row("view: no project around a venv", "test_a_venv_does_not_expose_its_project[own-.]",
        never("_launch/programs/installations.py",
              "is_venv(prefix) and not _ONLY_A_VENV.issuperset(names(prefix))")),
    row("python=: no template runs on it",
        "test_what_was_planted_is_confined_as_the_code_is[own-landlock-pth]",
        ("_launch/template_key.py", "return python if python.is_own else", "return python or")),
    row("python=: its links show nothing",
        "test_a_link_in_place_of_a_part_shows_nothing[own-native-before]",
        ("_launch/programs/runtimes.py", "in_place(installations.parts(venv))",
         "following(installations.parts(venv))")),
    row("python=: nor does a late link, on landlock",
        "test_a_link_in_place_of_a_part_shows_nothing[own-landlock-once planned]",
        (RULES, "if rights == READ else", "if False else")),
    row("python=: nor does a late link, on bubblewrap",
        "test_a_link_in_place_of_a_part_shows_nothing[ordinary-bubblewrap-once planned]",
        cut("_guest/entry/bubblewrap.py", " | wrapped.shown_as_planned(plan)")),
    row("python=: not started where no watchdog looks",
        "test_a_pool_with_no_cgroup_starts_nothing_ahead_that_no_watchdog_would_see",
        never("_client/connection.py",
              "self.runs_named_python and not self._launch.meter")),
    row("python=: not in an installer with the host's network",
        "test_a_named_environment_does_not_run_in_an_installer_that_has_the_hosts_network[True]",
        never("_sandbox/packages/installer.py", "spec.python and not key.scripts")),
    row("view: an interpreter in a project stays in place",
        "test_an_interpreter_in_a_project_cannot_be_moved_out_of_the_way[own-native]",
        (VIEW, "host._replace(pinned=tuple(sorted(pinned)))", "host")),
    row("LD_LIBRARY_PATH: only if Python needs it",
        "test_a_path_that_python_does_not_need_is_not_passed_on[own-libz.so.1]",
        ("_launch/programs/library_path.py", "linkage.needs(python, folders)", "True")),
    row("LD_LIBRARY_PATH: only its libraries",
        "test_only_the_shared_libraries_of_a_folder_are_shown[own-lib64]",
        cut("_launch/programs/library_path.py", " if _is_named_for_library(real) and elf.machine(real)")),
    row("/proc is fresh", "test_only_the_sandboxs_processes_are_in_sight[own]",
        drop(CONFINE, 'mounts.detach("/proc")'), drop(CONFINE, 'mounts.attach(proc, "/proc")')),
    row("/proc is masked", "test_sensitive_parts_of_proc_are_masked[own]",
        drop(CONFINE, "mounts.bind(blank, path)")),
    row("/proc/sys is read-only", MOUNT_FLAGS,
        (CONFINE, 'clone("/proc/sys"), mounts.READ_ONLY', 'clone("/proc/sys"), 0')),
    row("/dev is minimal", "test_dev_is_minimal[own]",
        ("_guest/confine/rootfs.py", '"/dev/tty"]', '"/dev/tty", "/dev/kmsg"]')),
    row("/dev/pts is new", "test_the_hosts_terminals_are_out_of_sight",
        (CONFINE, 'to_mount["/dev/pts"] = ', "_ = "),
        (BROKER, "in root.DEVICES:", 'in [*root.DEVICES, "/dev/pts"]:')),
    row("/dev/pts is capped", "test_one_sandbox_cannot_use_up_the_hosts_terminals",
        cut(CONFINE, ', max=plan["ptys"]')),
    row("/dev/shm is capped", "test_shared_memory_is_capped[1g]",
        (PLAN, "limits.disk else shared", "limits.disk else 2**30")),
    row("host folders: .git is read-only", "test_a_repository_cannot_be_changed_or_swapped[own-.]",
        (CONFINE, 'in plan["protected"]', "in ()")),
    row("host folders: .git cannot be swapped",
        "test_a_repository_cannot_be_changed_or_swapped[own-vendor/lib]",
        drop(CONFINE, "root.pin(folder, paths)")),
    row("host folders: a .git kept apart", "test_a_git_folder_that_is_kept_apart_is_protected",
        drop(FOLDERS, "trusted.update(layout.trusted_paths(repository, user))"),
        never(FOLDERS, "is_git_dir(folder)")),
    row("git: the user's hooks are read-only", PLANTED.format("husky"),
        cut("_host_folders/git_format/layout.py", "*own.hook_folders(base),")),
    row("git: the code's settings", PLANTED.format("fsmonitor"),
        (DISARM, "return config.is_harmless(setting)", "return True")),
    row("git: the code's hooks", PLANTED.format("hook"), drop(DISARM, "check_hooks(folder)")),
    row("git: the code's index", PLANTED.format("an index that leads into the git dir"),
        drop(DISARM, "check_index(folder, settings)")),
    row("git: the code's rebase", PLANTED.format("a rebase's exec"),
        drop(DISARM, "filter_resumed_work(folder)")),
    row("git: a missing hooksPath", PLANTED.format("a hooksPath that does not"),
        drop(DISARM, "self._check_forbidden(folder)")),
    row("git: between commands", "test_git_is_safe_between_commands[exec]",
        ("_sandbox/core.py", "if not self._git_guard or self.setup.spec.single_use:", "if True:")),
    row("git: the records", "test_a_writable_home_gives_no_way_to_the_records[own-native]",
        (FOLDERS, "{git.records} if git.records else set()", "set()")),
    row("git: a change through files", "test_git_is_safe_between_commands[files]",
        never("_sandbox/core.py", "must_search")),
    row("git: a killed caller", "test_a_killed_caller_is_covered[own]",
        drop("_host_folders/git_guard/guard.py", "watchers[parent].keep_running()")),
    row("git: hide and a tracked file", "test_a_link_to_a_tracked_file_is_refused",
        drop("_host_folders/git_guard/guard.py", "check_hidden_paths(host)")),
    row("host folders: a forged worktree", "test_a_forged_worktree_pointer_shows_nothing",
        cut(FOLDERS, "points_back and ")),
    row("host folders: hide", "test_a_hidden_file_cannot_be_read_moved_or_replaced[own]",
        drop(CONFINE, "root.blank_out(path)")),
    row("host folders: id-mapped", "test_new_files_belong_to_the_caller_and_hutch_leaves_none[own]",
        ("_launch/namespaces/namespaced_guest.py", '"as_owner": True', '"as_owner": False')),
    row("host folders: no set-uid file", "test_new_files_carry_no_setuid_bit[own-None]",
        (SECCOMP, "_NO_SETUID_FILES if host_writable else {}", "{}")),
    row("host folders: no lease", "test_no_lease_on_a_shown_file_can_stall_the_host",
        allow("fcntl")),

    # The process
    row("process: not the host's root", NOBODY, (BROKER, '"user"], NOBODY', '"user"], (0, 0)')),
    row("process: no supplementary groups", NOBODY, drop(BROKER, "os.setgroups([])")),
    row("process: no capabilities", NO_PRIVILEGE, KEEP_CAPABILITIES),
    row("process: no bounding set", NO_PRIVILEGE,
        drop(CONFINE, 'capabilities.limit_bounding_set(plan["capabilities"])')),
    row("process: no_new_privs", NO_PRIVILEGE,
        drop(CONFINE, "libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)")),
    row("process: a session of its own", NO_PRIVILEGE, drop(CHILD, "os.setsid()")),
    row("process: the helpers leave the caller's session",
        "test_the_helpers_keep_neither_the_callers_session_nor_its_descriptors",
        drop("_guest/broker/service.py", "os.setsid()")),
    row("process: no further user namespaces",
        "test_user_namespaces_are_refused_without_the_filter_too[own]",
        drop(CONFINE, 'namespaces.write_setting("user/max_user_namespaces", "0", settings)')),
    row("process: a core limit that starts no handler",
        "test_the_core_limit_stays_at_the_one_that_starts_no_handler[own]",
        ("_guest/confine/inherited_state.py", "(limit, limit)", "(0, limit)")),
    row("process: the core limit stays",
        "test_the_core_limit_stays_at_the_one_that_starts_no_handler[own]",
        (SECCOMP, "RLIMIT_CORE, PRETEND, ALLOW", "RLIMIT_CORE, ALLOW, ALLOW")),
    row("inherited: no environment", INHERITED,
        (RECIPE, "env = programs", f"env = {ENVIRON} | programs")),
    row("inherited: no descriptor of the guest's", INHERITED,
        drop(CHILD, "_close_all_but(len(streams), request_fd, reports)")),
    row("inherited: no descriptor of the caller's",
        "test_the_helpers_keep_neither_the_callers_session_nor_its_descriptors",
        drop("_guest/broker/service.py", "libc.closerange(BROKER_FD + 1, 2**31 - 1)")),
    row("inherited: no signal mask", INHERITED,
        drop(CHILD, "_signal.pthread_sigmask(_signal.SIG_SETMASK, ())")),
    row("inherited: no ignored signal", INHERITED,
        ("_guest/broker/service.py", "in _signal.valid_signals() - {", "in set() - {")),
    row("inherited: no memory", "test_the_callers_environment_is_not_in_memory",
        (RECIPE, '"scratch": SCRATCH', f'"scratch": SCRATCH, "caller": {ENVIRON}')),
    row("seccomp: installed", "test_the_filter_is_in_force[own]",
        drop(CONFINE, "libc.install_filter(program)")),
    row("seccomp: the old mount calls", SURFACE, allow("mount umount2 pivot_root")),
    row("seccomp: the new mount calls", SURFACE, allow("fsopen fsmount open_tree move_mount")),
    row("seccomp: unshare", SURFACE, allow("unshare")),
    row("seccomp: setns", SURFACE, allow("setns")),
    row("seccomp: clone's namespace flags", "test_clone_cannot_make_a_namespace", allow("clone")),
    row("seccomp: clone3 is absent", SURFACE, (SECCOMP, 'listns": ABSENT', 'listns": REFUSE')),
    row("seccomp: keyrings", SURFACE, allow("add_key request_key keyctl")),
    row("seccomp: bpf", SURFACE, allow("bpf")),
    row("seccomp: perf_event_open", SURFACE, allow("perf_event_open")),
    row("seccomp: userfaultfd", SURFACE, allow("userfaultfd")),
    row("seccomp: io_uring", SURFACE, allow("io_uring_setup")),
    row("seccomp: open_by_handle_at", SURFACE, allow("open_by_handle_at")),
    row("seccomp: modules", SURFACE, allow("init_module finit_module delete_module")),
    row("seccomp: kexec", SURFACE, allow("kexec_load kexec_file_load")),
    row("seccomp: TIOCSTI", ARGUMENTS, (SECCOMP, "(0x5412, 0x541C)", "(0x541C,)")),
    row("seccomp: TIOCLINUX", ARGUMENTS, (SECCOMP, "(0x5412, 0x541C)", "(0x5412,)")),
    row("seccomp: socket families", ARGUMENTS, (SECCOMP, "  _NO_SUCH_FAMILY,", "  ALLOW,")),
    row("seccomp: IP protocols", ARGUMENTS,
        (SECCOMP, "_IP_PROTOCOLS, ALLOW, _NO_SUCH_PROTOCOL", "_IP_PROTOCOLS, ALLOW, ALLOW")),
    row("seccomp: foreign tables", TABLES, (SECCOMP, "bpf.KILL_PROCESS", "by_number")),
    row("seccomp: x32 and future calls", TABLES, (SECCOMP, "cases, ABSENT", "cases, ALLOW")),
    row("seccomp: arm64's numbers", "test_numbers_agree_with_libseccomp[aarch64]",
        ("_launch/seccomp/syscall_numbers.py", "umount2 mount pivot_root", "umount2 pivot_root mount")),
    row("seccomp: socketpair and sendto stay", "test_ordinary_python_works",
        (SECCOMP, '"unshare setns"', '"unshare setns sendto"')),
    row("guest: not dumpable", GUEST, drop(CONFINE, "libc.prctl(libc.PR_SET_DUMPABLE, 0)")),
    row("guest: its forks are dumpable", INHERITED, drop(CHILD, "libc.set_dumpable(True)")),
    row("guest: deaf to signals", "test_signals_do_not_harm_the_guest",
        ("_guest/server/guest.py", "SIG_SETMASK, _BLOCKED", "SIG_SETMASK, ()")),
    row("guest: no prlimit", GUEST,
        (SECCOMP, "_unless_guest(0, _keep_core_limit(1))", "_keep_core_limit(1)")),
    row("guest: no renice", GUEST,
        (SECCOMP, "PRIO_USER, REFUSE, _unless_guest(1)),\n    \"ioprio",
         "PRIO_USER, REFUSE, ALLOW),\n    \"ioprio")),
    row("guest: the last to be killed for memory",
        "test_the_code_is_the_first_to_go_when_memory_runs_out[own]",
        drop(CHILD, "oom_order.make_first_victim()")),
    row("guest: exits when its channel closes",
        "test_wrappers_conformance.py::test_conformance[bubblewrap-nothing_outlives_a_killed_caller]",
        ("_guest/server/guest.py", "channel.open:", "channel.open or time.sleep(30):")),
    row("guest: a caller's fork does not keep it",
        "test_a_forked_child_does_not_keep_a_sandbox_alive[ctypes.PyDLL(None).fork]",
        cut("_guest/broker/service.py", "libc.pidfd_open(owner), ")),

    # Resources
    row("cgroup: below the caller's own", "test_on_v1_the_tree_lies_below_the_callers_own_cgroups",
        (TREE, "places[controller])", "os.path.dirname(places[controller]))")),
    row("cgroup: the caller is never moved", "test_claim_does_not_move_the_caller",
        (TREE, "self.locks.append(lock)",
         "self.locks.append(lock); write(path + '/cgroup.procs', b'0')")),
    row("cgroup: no swapping", "test_swap_is_off",
        drop(TREE, 'write(self._memory + "/memory.swappiness", b"0")')),
    row("cgroup: swap counts as memory", "test_swap_is_off",
        cut(CGROUP, '"/memory.memsw.limit_in_bytes", ')),
    row("cgroup: memory", "test_memory_limit_kills_a_hog",
        drop(CGROUP, 'write(self._memory + name, b"%d" % memory)')),
    row("cgroup: socket buffers", "test_socket_buffers_are_limited_too[True]",
        drop(CGROUP, 'write(child._memory + SOCKET_LIMIT, b"-1")')),
    row("cgroup: processes", "test_process_limit_refuses_forks",
        drop(CGROUP, 'write(self._pids + "/pids.max", b"%d" % processes)')),
    row("cgroup: cpus", "test_native[cpus_slows_a_hog]", drop(CGROUP, "write(*setting)")),
    row("cgroup: kills", "test_native[cancel_ends_detached_children_and_nothing_else]",
        (CGROUP, "            if self._is_empty():", "            if True:")),
    row("cgroup: one for each command", "test_native[usage_is_per_command]",
        ("_launch/cgroups/metered.py", "else self.meter.child()", "else self.meter")),
    row("no cgroup: a subreaper for each command",
        "test_the_whole_tree_is_followed_without_a_cgroup[a_timeout_ends_detached]",
        (CHILD, "truly_adopts = orphans.adopt()", "truly_adopts = True")),
    row("no cgroup: memory", "test_limits_hold_with_or_without_a_cgroup[ordinary-memory]",
        ("_guest/server/limits/watchdog.py", "return list(victims.items())", "return []")),
    row("no cgroup: memory of the whole tree",
        "test_the_whole_tree_is_followed_without_a_cgroup[memory_counts_all_processes]",
        ("_guest/server/limits/watchdog.py", "int(min(sum(sizes)", "int(min(max(sizes, default=0)")),
    row("no cgroup: cpu_time", "test_limits_hold_with_or_without_a_cgroup[ordinary-cpu_time]",
        never("_guest/server/limits/deadline.py", 'limits["cpu_time"]')),
    row("no cgroup: processes", "test_limits_hold_with_or_without_a_cgroup[ordinary-processes]",
        ("_guest/server/command.py", "[(resource.RLIMIT_NPROC, task_limit)]", "[]")),
    row("no cgroup: processes are counted in a user namespace",
        "test_without_a_cgroup_each_sandbox_still_has_its_own_count_of_processes",
        NO_USER_NAMESPACE),
    row("no cgroup: shared memory that is not mapped in", UNSEEN,
        never("_guest/server/limits/memory.py", "nameless")),
    row("no cgroup: socket buffers", UNSEEN,
        ("_guest/server/limits/memory.py", "+ _in_sockets(holder, sockets[index], buffers)", "")),
    row("no cgroup: page tables", UNSEEN, cut("_guest/server/limits/memory.py", "+ holder.page_tables()")),
    row("no cgroup: a peak between two polls",
        "test_a_peak_of_memory_between_two_polls_is_never_ok[run-native-ordinary]",
        ("_guest/server/limits/watchdog.py", "is_unseen = limit and", "is_unseen = False and"),
        ("_guest/server/limits/watchdog.py", "_USUAL_INTERVAL = 0.02", "_USUAL_INTERVAL = 9"),
        ("_guest/server/loop.py", "_FASTEST_FILL = 2**32", "_FASTEST_FILL = 1")),
    row("watched disk: deleted files that are not open",
        "test_deleted_files_that_are_not_open_count[landlock-ordinary]",
        drop("_guest/server/limits/watched_disk.py", "yield self._unlinked_bytes(counted)")),
    row("watched disk: counted before the result",
        "test_a_disk_that_is_over_its_limit_at_exit_is_never_ok[landlock-ordinary]",
        never("_guest/server/limits/watched_disk.py", "self._may_be_over()")),
    row("watched disk: overshoots do not add up",
        "test_commands_cannot_grow_a_disk_that_is_over_its_limit_for_ever[landlock-ordinary]",
        never("_guest/server/limits/watched_disk.py", "used > self._least_excess + _GRACE")),
    row("deadlines: in the guest", "test_a_caller_that_holds_the_gil_changes_no_result[native]",
        drop("_guest/server/limits/deadline.py", "self._expire(status)")),
    row("memory is not address space", "test_address_space_is_not_limited[own]",
        (CHILD, 'in exec_request["rlimits"]', 'in [*exec_request["rlimits"], (resource.RLIMIT_AS, 2**32)]')),
    row("disk: ENOSPC", "test_a_full_disk_is_not_a_memory_kill[own]",
        (PLAN, '"size": size,', '"size": 2**28,')),
    row("disk: inodes", "test_inodes_are_counted[own]",
        (PLAN, '"nr_inodes": size // _BLOCK', '"nr_inodes": 2**20')),
    row("disk: no preallocation", "test_a_watched_disk_cannot_be_taken_in_one_call[1g-ENOTSUP]",
        (SECCOMP, "_NO_PREALLOCATION if watched_disk else {}", "{}")),
    row("disk: the watchdog", "test_a_process_cannot_hide_a_deleted_file_from_the_disk_limit[abi3]",
        drop("_guest/server/limits/watched_disk.py", "self._writers.on_disk_overflow()")),
    row("thread pools are sized", "test_thread_pools_are_sized_to_cpus",
        ("_launch/programs/environment.py", "if cpus else {}", "if False else {}")),

    # Files crossing the boundary
    row("files: with the code's own rights",
        "test_native[under_the_root_reaches_no_more_than_the_code_could]", KEEP_CAPABILITIES),
    row("files: within the workspace", "test_native[paths_and_links_cannot_leave_the_workspace]",
        never("_os/paths.py", "names[: len(self._names)] != self._names")),
    row("download: follows no link",
        "test_native[a_download_never_writes_through_a_link_on_the_host]",
        cut(DOWNLOAD, " | os.O_NOFOLLOW")),
    row("download: no special file", UNSAFE_DOWNLOAD, cut(DOWNLOAD, 'entry.type == "other" or ')),
    row("download: no link that leaves", UNSAFE_DOWNLOAD, (DOWNLOAD, "_leads_out(entry)", "False")),
    row("download: no set-uid bit", UNSAFE_DOWNLOAD,
        (DOWNLOAD, "entry.mode & 0o755", "0o4000 | entry.mode")),
    row("snapshot: no name that leaves", "test_unfit_archive_is_refused_with_its_cause[parent]",
        never("_sandbox/files/entry_validator.py", "not is_plain_path(path)"),
        never("_sandbox/files/entry_validator.py", 'folder and self._types.get(folder) != "directory"')),
    row("snapshot: nothing through a link",
        "test_no_entry_is_ever_given_out_that_passes_through_a_link_or_leaves",
        never("_sandbox/files/entry_validator.py", 'folder and self._types.get(folder) != "directory"')),
    row("snapshot: no device", "test_unfit_archive_is_refused_with_its_cause[device]",
        ("_sandbox/files/snapshot_file.py", "    if member.type not in _TYPES",
         "    _TYPES[tarfile.CHRTYPE] = 'file'\n    if member.type not in _TYPES")),
    row("snapshot: no set-uid bit", "test_unfit_archive_is_refused_with_its_cause[set-uid]",
        never("_sandbox/files/snapshot_file.py", "member.mode & ~0o777")),
    row("snapshot: no damage goes unnoticed", "test_a_flipped_bit_anywhere_is_refused",
        cut("_sandbox/files/snapshot_file.py", " == expected")),
    row("snapshot: no endless map of holes",
        "test_unfit_archive_is_refused_with_its_cause[endless map]",
        drop("_storage/sparse_tar.py", "admit(count)")),
    row("terminal: no string or query", "test_a_terminal_gets_colour_and_no_more",
        never("_cli/streams.py", "os.isatty(fd)")),
    row("workspace: no set-uid bit in an export", UNSAFE_EXPORT,
        (EXPORT, "member.mode & 0o755", "member.mode & 0o7755")),
    row("workspace: no link that leaves in an export", UNSAFE_EXPORT,
        (EXPORT, 'return not target.startswith("/")', 'return True or not target.startswith("/")')),
    row("workspace: changing owner follows no link",
        "test_a_workspace_changes_owner_without_following_its_links",
        cut("_launch/forked/forked_guest.py", ", follow_symlinks=False")),
    row("workspace: removing follows no link", "test_remove_tree_follows_no_links",
        cut("_os/locked_dirs.py", " | os.O_NOFOLLOW")),

    # Without user namespaces
    row("landlock: rules on paths", CALLERS_FILES, drop(RULES, "_restrict_self(fd, 0)")),
    row("landlock: truncation", CALLERS_FILES,
        (RULES, "(1 << 16) - 1", "(1 << 16) - 1 - _TRUNCATE")),
    row("landlock: ABI 3 or later",
        "test_a_landlock_that_would_let_any_file_be_truncated_is_refused[abi3]",
        never("_backends/landlock/abi.py", "abi < 3")),
    row("landlock: chmod", CALLERS_FILES, unwatch("chmod fchmod fchmodat")),
    row("landlock: chown", CALLERS_FILES, unwatch("chown fchownat")),
    row("landlock: utime", CALLERS_FILES, unwatch("utimensat"),
        ("_guest/supervisor/self_test.py", 'utime("/hutch-trial")', 'chmod("trial", 0, dir_fd=0)')),
    row("landlock: extended attributes", CALLERS_FILES, unwatch("setxattr")),
    row("landlock: file flags", CALLERS_FILES, unwatch("ioctl")),
    row("landlock: leases", CALLERS_FILES, cut(CALLS, "*seccomp.LEASES, ")),
    row("landlock: the guest acts only in writable folders", CALLERS_FILES,
        (SUPERVISOR, "startswith(self._writable)", 'startswith(b"/")')),
    row("landlock: signals, by scope", f"{CALLERS_PROCESSES}[abi6]",
        (RULES, "_BOTH_SCOPES = 0x3", "_BOTH_SCOPES = 0x1")),
    row("landlock: signals, before ABI 6", f"{CALLERS_PROCESSES}[abi5]",
        (CALLS, "ALLOW if scoped else _self_or_notify(0)", "ALLOW")),
    row("landlock: signals by pidfd", f"{CALLERS_PROCESSES}[abi5]", unwatch("pidfd_send_signal")),
    row("landlock: F_SETOWN", f"{CALLERS_PROCESSES}[abi5]",
        (CALLS, "_F_SETOWN, NOTIFY", "_F_SETOWN, ALLOW")),
    row("landlock: prlimit", f"{CALLERS_PROCESSES}[abi6]", unwatch("prlimit64")),
    row("landlock: setpriority", f"{CALLERS_PROCESSES}[abi6]", unwatch("setpriority")),
    row("landlock: affinity", f"{CALLERS_PROCESSES}[abi6]", unwatch("sched_setaffinity")),
    row("landlock: no signal to the guest", "test_the_code_cannot_harm_its_guest[abi6]",
        cut(CALLS, "GUEST_PID, ")),
    row("landlock: no listener of the code's own",
        "test_without_namespaces_the_code_cannot_signal_everyone_or_answer_itself",
        unwatch("seccomp")),
    row("landlock: socket files", f"{CALLERS_SOCKETS}[abi-own-False]", unwatch("connect")),
    row("landlock: socket files, on the host's network", f"{CALLERS_SOCKETS}[abi-own-host]",
        (CALLS, "AF_UNIX, _DENIED, seccomp", "AF_UNIX, ALLOW, seccomp")),
    row("landlock: datagrams to socket files", f"{CALLERS_SOCKETS}[abi-own-False]",
        unwatch("socketpair")),
    row("landlock: abstract sockets",
        "test_the_code_can_listen_on_a_socket_file_but_not_on_a_host_wide_name[abi5]",
        unwatch("bind")),
    row("landlock: UDP and TCP", "test_only_the_hosts_network_reaches_a_listener[abi-own]",
        unwatch("socket")),
    row("landlock: System V IPC", "test_system_v_ipc_is_absent[abi-own]",
        cut(CALLS, "        _HOST_WIDE_IPC,\n")),
    row("landlock: a private /dev/shm", "test_shared_memory_is_private[abi-own]",
        ("_backends/landlock/landlocked_template.py", '*("/proc", ', '*("/proc", "/dev/shm", ')),
    row("landlock: multiprocessing has /dev/shm", "test_multiprocessing_works[abi-own-fork]",
        (CALLS, "_O_EXCL, NOTIFY, ALLOW", "_O_EXCL, ALLOW, ALLOW")),
    row("landlock: the caller's terminals", TERMINALS,
        (LANDLOCK, "granted + own", "granted + self._terminals")),
    row("landlock: opening for ioctls alone", TERMINALS,
        (CALLS, "_O_RDWR, _DENIED, then", "_O_RDWR, then, then")),
    row("landlock: no capabilities", "test_the_code_holds_no_privilege[abi-own]",
        drop(LANDLOCK, "capabilities.set_capabilities(())")),
    row("landlock: root becomes nobody", "test_root_becomes_nobody_or_says_that_it_cannot[abi-own]",
        ("_backends/landlock/landlocked_guest.py", "None if host.shown or lease else", "None if True else")),
    row("landlock: staying root is reported",
        "test_root_becomes_nobody_or_says_that_it_cannot[abi-own]",
        drop("_backends/landlock/backend.py", 'unsupported["security"] = _STAYS_ROOT')),
    row("landlock: hide is refused", REFUSED, never(GAPS, "hidden")),
    row("landlock: a writable .git is refused", REFUSED, never(GAPS, "host.protected")),
    row("landlock: other sandboxes' files",
        "test_the_folder_that_holds_other_sandboxes_cannot_be_shown[abi-own-read]",
        never(GAPS, "below(scratch, folder.host) is not None")),
    row("landlock: nothing outlives a killed guest",
        "test_a_guest_that_is_killed_leaves_no_process_where_no_cgroup_holds_them[abi-own]",
        drop("_guest/broker/landlock.py", "libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)"),
        ("_guest/server/parent_death.py", "if not self._is_needed:", "if True:")),
    row("landlock: nothing outlives all of hutch's processes",
        "test_the_code_ends_when_the_caller_and_every_helper_are_killed[landlock-run]",
        unwatch("setsid setpgid")),

    # What bubblewrap does not share with native
    row("bubblewrap: IPC namespace", WRAPPED, cut(BWRAP, '"--unshare-ipc", ')),
    row("bubblewrap: network namespace", WRAPPED,
        ("_backends/bubblewrap/bwrap_process.py", '["--unshare-net"]', "[]")),
    row("bubblewrap: seccomp", WRAPPED,
        drop("_guest/confine/wrapped.py", 'libc.install_filter(bytes.fromhex(plan["filter"]))')),
    row("bubblewrap: a read-only root",
        "test_only_its_own_folders_are_writable_and_each_is_capped",
        ("_backends/bubblewrap/bwrap_process.py", ', "--remount-ro", "/"]', "]")),
    row("bubblewrap: /proc is masked", "test_the_guest_and_the_kernels_secrets_are_out_of_reach",
        ("_backends/bubblewrap/layout.py", "in HIDDEN_IN_PROC", "in ()")),
    row("bubblewrap: .git and hide", "test_a_projects_repositories_and_hidden_paths_are_guarded",
        cut("_backends/bubblewrap/bwrap_process.py", "*guards, ")),
    row("bubblewrap: private propagation", "test_no_mount_reaches_a_caller_whose_mounts_are_shared",
        drop("_guest/broker/drop_root.py", "mounts.stop_propagation()")),

    # The server
    row("server: only its own user", "test_another_user_gets_only_health[ipv4]",
        ("_server/api/guard.py", "and not _is_own_user(scope)", "and False")),
    row("server: a head's deadline", "test_a_head_has_a_deadline[False]",
        ("_server/connections.py", "(self.disconnect, timeout)", "(self.disconnect)")),
    row("server: a body's deadline", "test_a_body_has_a_deadline_however_fast_it_began[POST]",
        cut("_server/pacing.py", ", _BODY_TIMEOUT")),
    row("server: connections", "test_connections_beyond_the_bound_do_not_shut_others_out[silent]",
        ("_server/connections.py", "len(self._open) >= self._most", "False")),
    row("server: stalled bodies", "test_stalled_bodies_give_way",
        drop("_server/traffic.py", "self.bodies.evict_stalled()")),
    row("server: stalled clients at a stop",
        "test_a_stop_waits_for_a_body_that_is_coming_and_for_no_stalled_client",
        drop("_server/connections.py", "_drop_stalled(self._traffic.waiting - self._idle)")),
    row("server: unread replies",
        "test_unread_replies_give_way_and_those_that_are_read_arrive_whole[run]",
        ("_server/traffic.py", "size <= _SMALL or", "True or")),
    row("server: an unread link", "test_a_link_that_reads_nothing_is_sent_little_and_gives_way",
        never("_server/link/client_connection.py", "op in _READS")),
    row("server: JSON values", "test_a_body_of_too_many_values_is_refused_unparsed[/v1/judge]",
        ("_server/pacing.py", "most)) > most", "most)) < 0")),
    row("server: its log", "test_strangers_cannot_flood_the_log",
        ("_server/log.py", "self._counts[place] <= _REPEATS", "True")),
    row("server: a judgement's output", "test_output_is_bounded_in_all_but_is_judged_whole",
        ("_judge/judge.py", "retention.keep(last)", "last")),

    # Interruptions and stopped helpers
    row("loop: a stopped template", "test_a_template_that_stays_stopped_is_replaced[native]",
        drop("_launch/forked/forked_guest.py", "template.mark_stalled()")),
]
# fmt: on
