"""Each protection, the test that must fail without it, and the edits that remove it.

Not here, because the namespaces around a test would not hold what they do, or would stop them:
`docker` and `gvisor`, `firejail`, `microvm`, and what only cgroup v2 has. `wasm` has none of these.
"""

from typing import NamedTuple

from mutations_edits import (
    Code,
    Edit,
    add,
    always,
    assign,
    define,
    drop,
    never,
    redirect,
    replace,
    returns,
    skip,
)


class Mutation(NamedTuple):
    protection: str
    test: str
    edits: tuple[Edit, ...]
    in_verify: bool
    """The protection is a part of `verify`, so the rest of that stays."""


def row(protection, test, *edits, in_verify=False):
    return Mutation(protection, test, edits, in_verify)


def after(where, step, code):
    """Do something harmful after a step that returns nothing."""
    return replace(where, step, Code(f"OLD or {code}"))


def show(path):
    return add("view.SYSTEM", [Code(path)])


def allow(names):
    """Have the default filter let these calls through."""
    return add("default_filter", {names: ALLOW}, to="_KERNEL_SURFACE")


def unwatch(names):
    """Have `landlock`'s filter let these calls through, in the last of its tables."""
    return add("command_filter", {names: ALLOW}, to="_shared_memory")


TIOCSTI, TIOCLINUX = 0x5412, 0x541C
SCOPE_ABSTRACT_UNIX_SOCKET = 0x1

ALLOW, REFUSE = Code("ALLOW"), Code("REFUSE")
ENVIRON = Code("dict(__import__('os').environ)")
PARENTS = Code("{key: os.path.dirname(path) for key, path in OLD.items()}")

NO_USER_NAMESPACE = (
    drop("confine", "ids", near="enter_user_namespace"),
    redirect("confine", "enter_user_namespace", Code("namespaces.unshare")),
)
KEEP_CAPABILITIES = skip("confine", "set_capabilities")
ANY_PARENT = never("EntryValidator._problem", "directory")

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
LEAVES_ROOT = "test_root_becomes_nobody_or_says_that_it_cannot[abi-own]"
ROOT_RIGHTS = "test_root_leaves_its_groups_and_its_bounding_set[abi-own]"
UNHARMED = "test_the_code_cannot_harm_its_guest[abi6]"
WRAPPED = "test_the_code_has_new_namespaces_the_filter_and_no_privilege"

# fmt: off
SELF_CHECK = row(
    "a restriction that does not take effect is a setup error",
    "test_a_restriction_that_does_not_take_effect_is_a_setup_error[native-bounding-set]",
    skip("verify.require"), in_verify=True)

MUTATIONS = [
    SELF_CHECK,

    # Namespaces and mounts
    row("namespace: user", "test_sandboxes_share_no_namespace", *NO_USER_NAMESPACE),
    row("namespace: mount", "test_sandboxes_share_no_namespace",
        skip("sandbox_root.build", "unshare"), skip("sandbox_root.build", "_build_files"),
        skip("_mask_proc", "bind"), skip("_mask_proc", "attach")),
    row("namespace: PID", "test_sandboxes_share_no_namespace", skip("NativeHooks.fork", "unshare")),
    row("namespace: network",
        "test_a_host_listener_is_reached_only_on_the_hosts_network[own-False-ECONNREFUSED]",
        assign("make_start", "own_network", False)),
    row("namespace: IPC", NAMESPACES, drop("_OWN_NAMESPACES", "IPC")),
    row("namespace: UTS", NAMESPACES,
        drop("_OWN_NAMESPACES", "UTS"), skip("confine", "sethostname")),
    row("namespace: cgroup", NAMESPACES, drop("_OWN_NAMESPACES", "CGROUP")),
    row("setgroups is denied", "test_groups_cannot_be_dropped[own]",
        skip("NativeBroker.start_template", "write_setting"),
        *NO_USER_NAMESPACE),  # the kernel maps no group in that one until it is denied
    row("the host's name is hidden", "test_etc_names_none_of_the_hosts_users",
        skip("confine", "sethostname")),
    row("loopback is up", "test_loopback_is_up_and_alone[own]",
        skip("confine", "bring_up_loopback")),
    row("mounts: private propagation", SUBMOUNTS, replace("restrict", "_MS_PRIVATE", 0)),
    row("mounts: the old root is detached", MOUNT_FLAGS,
        skip("become_root", "detach"),
        *NO_USER_NAMESPACE),  # which the kernel would refuse in such a root
    row("mounts: nosuid on new ones", MOUNT_FLAGS, drop("mounts.create", "NO_SUID")),
    row("mounts: nosuid on the host's", MOUNT_FLAGS, drop("restrict", "NO_SUID")),
    row("mounts: nodev on the disk", MOUNT_FLAGS, replace("split_disk", "NO_DEVICES", 0)),
    row("mounts: nodev on the host's", MOUNT_FLAGS, drop("TreeOpener.open_tree", "NO_DEVICES")),
    row("mounts: submounts are read-only", SUBMOUNTS, replace("restrict", "_AT_RECURSIVE", 0)),
    row("mounts: the root is read-only", MOUNT_FLAGS,
        skip("NativeBroker._become_template", "make_read_only")),
    row("mounts: a root with host folders is read-only",
        "test_mounts_are_private_and_restricted[own-True]",
        skip("_build_files", "make_read_only")),
    row("mounts: the system is read-only", MOUNT_FLAGS,
        assign("view._tree", "writable", Code("not as_owner"))),
    row("mounts: `read` is read-only", "test_read_shows_a_private_folder_and_refuses_changes[own]",
        replace("NativeLaunch._make_start", "writable", True)),
    row("view: a generated /etc", "test_etc_names_none_of_the_hosts_users",
        add("_ETC_FILES", ("passwd",))),
    row("view: no home folder", "test_the_home_folder_is_out_of_sight", show("os.environ['HOME']")),
    row("view: no working directory", "test_the_callers_folders_are_out_of_sight[own]",
        show("os.getcwd()")),
    row("view: no host socket", "test_native[the_hosts_listeners_are_out_of_reach]",
        show("os.environ['TMPDIR']")),
    row("view: no project around a venv", "test_a_venv_does_not_expose_its_project[own-.]",
        never("parts", "_ONLY_A_VENV")),
    row("python=: no template runs on it",
        "test_what_was_planted_is_confined_as_the_code_is[own-landlock-pth]",
        always("TemplateKey.guest_python", "is_own")),
    row("python=: its links show nothing",
        "test_a_link_in_place_of_a_part_shows_nothing[own-native-before]",
        redirect("named_python", "in_place", Code("footprint.following"), near="parts")),
    row("python=: nor does a late link, on landlock",
        "test_a_link_in_place_of_a_part_shows_nothing[own-landlock-once planned]",
        never("rule", "READ")),
    row("python=: nor does a late link, on bubblewrap",
        "test_a_link_in_place_of_a_part_shows_nothing[ordinary-bubblewrap-once planned]",
        drop("BubblewrapLaunch._prepare", "read_only_mounts"), in_verify=True),
    row("python=: not started where no watchdog looks",
        "test_a_pool_with_no_cgroup_starts_nothing_ahead_that_no_watchdog_would_see",
        never("GuestConnection.expect", "runs_named_python")),
    row("python=: not in an installer with the host's network",
        "test_a_named_environment_does_not_run_in_an_installer_that_has_the_hosts_network[True]",
        never("installer._install", "scripts")),
    row("view: an interpreter in a project stays in place",
        "test_an_interpreter_in_a_project_cannot_be_moved_out_of_the_way[own-native]",
        assign("check_and_pin", "pinned", Code("host.pinned"), near="_replace")),
    row("LD_LIBRARY_PATH: only if Python needs it",
        "test_a_path_that_python_does_not_need_is_not_passed_on[own-libz.so.1]",
        replace("needed_by", "needs", True)),
    row("LD_LIBRARY_PATH: only its libraries",
        "test_only_the_shared_libraries_of_a_folder_are_shown[own-lib64]",
        always("library_path.files", "_is_named_for_library")),
    row("/proc is fresh", "test_only_the_sandboxs_processes_are_in_sight[own]",
        skip("_build_files", "detach"), skip("_build_files", "attach", near="/proc")),
    row("/proc is masked", "test_sensitive_parts_of_proc_are_masked[own]",
        skip("_mask_proc", "bind")),
    row("/proc/sys is read-only", MOUNT_FLAGS, replace("_mask_proc", "READ_ONLY", 0)),
    row("/dev is minimal", "test_dev_is_minimal[own]", add("DEVICES", ["/dev/kmsg"])),
    row("/dev/pts is new", "test_the_hosts_terminals_are_out_of_sight",
        drop("_attach_with_terminals", "/dev/pts"),
        add("NativeBroker.start_template", ["/dev/pts"], to="DEVICES")),
    row("/dev/pts is capped", "test_one_sandbox_cannot_use_up_the_hosts_terminals",
        drop("_attach_with_terminals", "max")),
    row("/dev/shm is capped", "test_shared_memory_is_capped[1g]",
        assign("tmpfs_options", "shared", 2**30)),
    row("host folders: .git is read-only", "test_a_repository_cannot_be_changed_or_swapped[own-.]",
        replace("_build_files", "protected", ())),
    row("host folders: .git cannot be swapped",
        "test_a_repository_cannot_be_changed_or_swapped[own-vendor/lib]",
        skip("_build_files", "pin")),
    row("host folders: a .git kept apart", "test_a_git_folder_that_is_kept_apart_is_protected",
        replace("_git_paths", "trusted_paths", ()),
        replace("_git_paths", "is_git_dir", False, near="folder")),
    row("git: the user's hooks are read-only", PLANTED.format("husky"),
        drop("trusted_paths", "own.hook_folders")),
    row("git: the code's settings", PLANTED.format("fsmonitor"),
        replace("_Disarmer._check_git_dir", "config.is_harmless", True)),
    row("git: the code's hooks", PLANTED.format("hook"),
        skip("_Disarmer._check_git_dir", "check_hooks")),
    row("git: the code's index", PLANTED.format("an index that leads into the git dir"),
        skip("_Disarmer._check_git_dir", "check_index")),
    row("git: the code's rebase", PLANTED.format("a rebase's exec"),
        skip("_Disarmer._check_git_dir", "filter_resumed_work")),
    row("git: a missing hooksPath", PLANTED.format("a hooksPath that does not"),
        skip("_Disarmer._visit", "_check_forbidden")),
    row("git: between commands", "test_git_is_safe_between_commands[exec]",
        returns("Instance.disarm_git", [])),
    row("git: the records", "test_a_writable_home_gives_no_way_to_the_records[own-native]",
        never("resolve._guarded", "records")),
    row("git: a change through files", "test_git_is_safe_between_commands[files]",
        skip("FilesCore._change", "disarm_git")),
    row("git: a killed caller", "test_a_killed_caller_is_covered[own]",
        skip("_watched_folder", "keep_running")),
    row("git: hide and a tracked file", "test_a_link_to_a_tracked_file_is_refused",
        skip("GitGuard.__init__", "check_hidden_paths")),
    row("host folders: a forged worktree", "test_a_forged_worktree_pointer_shows_nothing",
        drop("_shared_git_folders", "points_back")),
    row("host folders: hide", "test_a_hidden_file_cannot_be_read_moved_or_replaced[own]",
        skip("_build_files", "mask_path")),
    row("host folders: id-mapped", "test_new_files_belong_to_the_caller_and_hutch_leaves_none[own]",
        assign("NativeLaunch._make_start", "as_owner", False, near="shown")),
    row("host folders: no set-uid file", "test_new_files_carry_no_setuid_bit[own-None]",
        replace("_guards", "_NO_SETUID_FILES", {})),
    row("host folders: no lease", "test_no_lease_on_a_shown_file_can_stall_the_host",
        allow("fcntl")),

    # The process
    row("process: not the host's root", NOBODY,
        replace("NativeBroker.start_template", "NOBODY", (0, 0))),
    row("process: no supplementary groups", NOBODY,
        skip("NativeBroker.start_template", "setgroups")),
    row("process: no capabilities", NO_PRIVILEGE, KEEP_CAPABILITIES),
    row("process: no bounding set", NO_PRIVILEGE, skip("confine", "limit_bounding_set")),
    row("process: no_new_privs", NO_PRIVILEGE, skip("confine", "forbid_new_privileges")),
    row("process: a session of its own", NO_PRIVILEGE, skip("_start_session", "setsid")),
    row("process: the helpers leave the caller's session",
        "test_the_helpers_keep_neither_the_callers_session_nor_its_descriptors",
        skip("_leave_callers_session", "setsid")),
    row("process: no further user namespaces",
        "test_user_namespaces_are_refused_without_the_filter_too[own]",
        skip("forbid_user_namespaces", "write_setting")),
    row("process: a core limit that starts no handler",
        "test_the_core_limit_stays_at_the_one_that_starts_no_handler[own]",
        assign("forbid_core_dumps", "limit", 0)),
    row("process: the core limit stays",
        "test_the_core_limit_stays_at_the_one_that_starts_no_handler[own]",
        replace("_keep_core_limit", "FAKE_SUCCESS", ALLOW)),
    row("inherited: no environment", INHERITED,
        assign("NativeTemplateKey.start", "env", Code(f"{ENVIRON} | OLD"))),
    row("inherited: no descriptor of the guest's", INHERITED,
        skip("become_command", "_close_all_but")),
    row("inherited: no descriptor of the caller's",
        "test_the_helpers_keep_neither_the_callers_session_nor_its_descriptors",
        skip("service.serve", "closerange")),
    row("inherited: no signal mask", INHERITED, skip("_detach_from_guest", "pthread_sigmask")),
    row("inherited: no ignored signal", INHERITED,
        replace("_leave_callers_session", "valid_signals", set())),
    row("inherited: no memory", "test_the_callers_environment_is_not_in_memory",
        add("NativeTemplateKey.start", {"caller": ENVIRON}, to="root_view", near="scratch")),
    row("seccomp: installed", "test_the_filter_is_in_force[own]",
        skip("confine", "install_filters")),
    row("seccomp: the old mount calls", SURFACE, allow("mount umount2 pivot_root")),
    row("seccomp: the new mount calls", SURFACE, allow("fsopen fsmount open_tree move_mount")),
    row("seccomp: unshare", SURFACE, allow("unshare")),
    row("seccomp: setns", SURFACE, allow("setns")),
    row("seccomp: clone's namespace flags", "test_clone_cannot_make_a_namespace", allow("clone")),
    row("seccomp: clone3 is absent", SURFACE, add("_KERNEL_SURFACE", {"clone3": REFUSE})),
    row("seccomp: keyrings", SURFACE, allow("add_key request_key keyctl")),
    row("seccomp: bpf", SURFACE, allow("bpf")),
    row("seccomp: perf_event_open", SURFACE, allow("perf_event_open")),
    row("seccomp: userfaultfd", SURFACE, allow("userfaultfd")),
    row("seccomp: io_uring", SURFACE, allow("io_uring_setup")),
    row("seccomp: open_by_handle_at", SURFACE, allow("open_by_handle_at")),
    row("seccomp: modules", SURFACE, allow("init_module finit_module delete_module")),
    row("seccomp: kexec", SURFACE, allow("kexec_load kexec_file_load")),
    row("seccomp: TIOCSTI", ARGUMENTS, drop("REFUSED_IOCTLS", TIOCSTI)),
    row("seccomp: TIOCLINUX", ARGUMENTS, drop("REFUSED_IOCTLS", TIOCLINUX)),
    row("seccomp: socket families", ARGUMENTS,
        replace("INTERNET_SOCKET", "_NO_SUCH_FAMILY", ALLOW)),
    row("seccomp: IP protocols", ARGUMENTS,
        replace("INTERNET_SOCKET", "_NO_SUCH_PROTOCOL", ALLOW, near="_IP_PROTOCOLS")),
    row("seccomp: foreign tables", TABLES,
        replace("filters.build", "KILL_PROCESS", Code("by_number"))),
    row("seccomp: x32 and future calls", TABLES, replace("filters.build", "ABSENT", ALLOW)),
    row("seccomp: arm64's numbers", "test_numbers_agree_with_libseccomp[aarch64]",
        add("_AARCH64", "40 pivot_root mount")),  # the two change places
    row("seccomp: socketpair and sendto stay", "test_ordinary_python_works",
        add("_KERNEL_SURFACE", {"sendto": REFUSE})),
    row("guest: not dumpable", GUEST, skip("confine", "make_undumpable")),
    row("guest: its forks are dumpable", INHERITED,
        skip("_drop_guest_protections", "set_dumpable")),
    row("guest: deaf to signals", "test_signals_do_not_harm_the_guest",
        skip("prepare_to_be_parent", "pthread_sigmask")),
    row("guest: no prlimit", GUEST,
        replace("_GUARD", "_unless_guest", Code("_keep_core_limit(1)"), near="_keep_core_limit")),
    row("guest: no renice", GUEST, replace("_GUARD", "_unless_guest", ALLOW, near="PRIO_USER")),
    row("guest: the last to be killed for memory",
        "test_the_code_is_the_first_to_go_when_memory_runs_out[own]",
        skip("_drop_guest_protections", "make_first_victim")),
    row("guest: exits when its channel closes",
        "test_wrappers_conformance.py::test_conformance[bubblewrap-nothing_outlives_a_killed_caller]",
        replace("Guest.serve", "channel.open", Code("OLD or time.sleep(30)"))),
    row("guest: a caller's fork does not keep it",
        "test_a_forked_child_does_not_keep_a_sandbox_alive[ctypes.PyDLL(None).fork]",
        drop("_serve_requests", "pidfd_open", near="owner")),

    # Resources
    row("cgroup: below the caller's own", "test_on_v1_the_tree_lies_below_the_callers_own_cgroups",
        replace("_TreeV1.__init__", "places", PARENTS, near="folder")),
    row("cgroup: the caller is never moved", "test_claim_does_not_move_the_caller",
        after("CgroupTree._create_locked_in", "locks.append",
              "write(path + '/cgroup.procs', b'0')")),
    row("cgroup: no swapping", "test_swap_is_off",
        skip("_TreeV1._prepare_memory", "write", near="/memory.swappiness")),
    row("cgroup: swap counts as memory", "test_swap_is_off",
        drop("MEMORY_LIMITS_V1", "/memory.memsw.limit_in_bytes")),
    row("cgroup: memory", "test_memory_limit_kills_a_hog",
        skip("CgroupV1.limit", "write", near="memory")),
    row("cgroup: socket buffers", "test_socket_buffers_are_limited_too[True]",
        skip("CgroupV1.child", "write")),
    row("cgroup: processes", "test_process_limit_refuses_forks", skip("Cgroup._limit_processes")),
    row("cgroup: cpus", "test_native[cpus_slows_a_hog]",
        skip("CgroupV1.limit", "write", near="setting")),
    row("cgroup: kills", "test_native[cancel_ends_detached_children_and_nothing_else]",
        returns("Cgroup.kill", True)),
    row("cgroup: one for each command", "test_native[usage_is_per_command]",
        always("MeteredLaunch.new_meter", "single_use")),
    row("no cgroup: a subreaper for each command",
        "test_the_whole_tree_is_followed_without_a_cgroup[a_timeout_ends_detached]",
        replace("_fork_subreaper", "adopt", True)),
    row("no cgroup: memory", "test_limits_hold_with_or_without_a_cgroup[ordinary-memory]",
        replace("Watchdog._choose_victims", "victims.items", ())),
    row("no cgroup: memory of the whole tree",
        "test_the_whole_tree_is_followed_without_a_cgroup[memory_counts_all_processes]",
        replace("Watchdog._choose_victims", "sum", Code("max(sizes, default=0)"),
                near="_most_in_use")),
    row("no cgroup: cpu_time", "test_limits_hold_with_or_without_a_cgroup[ordinary-cpu_time]",
        never("DeadlineTimer._schedule_check", "cpu_time")),
    row("no cgroup: processes", "test_limits_hold_with_or_without_a_cgroup[ordinary-processes]",
        never("child._run", "task_limit")),
    row("no cgroup: processes are counted in a user namespace",
        "test_without_a_cgroup_each_sandbox_still_has_its_own_count_of_processes",
        *NO_USER_NAMESPACE),
    row("no cgroup: shared memory that is not mapped in", UNSEEN,
        never("NonResidentMemory.measure", "nameless")),
    row("no cgroup: socket buffers", UNSEEN, drop("NonResidentMemory.measure", "_in_sockets")),
    row("no cgroup: the kernel is asked about sockets", UNSEEN, skip("confine", "open_interface")),
    row("no cgroup: page tables", UNSEEN, drop("NonResidentMemory.measure", "page_tables")),
    row("no cgroup: a peak between two polls",
        "test_a_peak_of_memory_between_two_polls_is_never_ok[run-native-ordinary]",
        never("UsageTally.settle", "ended_over"), define("watchdog._USUAL_INTERVAL", 9),
        define("_FASTEST_FILL", 1)),  # so that no poll sees it
    row("watched disk: deleted files that are not open",
        "test_deleted_files_that_are_not_open_count[landlock-ordinary]",
        returns("WatchedDisk._unlinked_bytes", 0)),
    row("watched disk: counted before the result",
        "test_a_disk_that_is_over_its_limit_at_exit_is_never_ok[landlock-ordinary]",
        never("WatchedDisk.settle", "_may_be_over")),
    row("watched disk: overshoots do not add up",
        "test_commands_cannot_grow_a_disk_that_is_over_its_limit_for_ever[landlock-ordinary]",
        never("WatchedDisk.admit", "_GRACE")),
    row("deadlines: in the guest", "test_a_caller_that_holds_the_gil_changes_no_result[native]",
        skip("DeadlineTimer._schedule_check", "_expire")),
    row("memory is not address space", "test_address_space_is_not_limited[own]",
        after("child._run", "chdir", "resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))")),
    row("disk: ENOSPC", "test_a_full_disk_is_not_a_memory_kill[own]",
        assign("tmpfs_options", "size", 2**28, near="nr_inodes")),
    row("disk: inodes", "test_inodes_are_counted[own]",
        assign("tmpfs_options", "nr_inodes", 2**20)),
    row("disk: no preallocation", "test_a_watched_disk_cannot_be_taken_in_one_call[1g-ENOTSUP]",
        replace("_guards", "_NO_PREALLOCATION", {})),
    row("disk: the watchdog", "test_a_process_cannot_hide_a_deleted_file_from_the_disk_limit[abi3]",
        skip("WatchedDisk._check_total", "on_disk_overflow")),
    row("thread pools are sized", "test_thread_pools_are_sized_to_cpus",
        returns("thread_pools", {})),

    # Files crossing the boundary
    row("files: with the code's own rights",
        "test_native[under_the_root_reaches_no_more_than_the_code_could]",
        KEEP_CAPABILITIES),
    row("files: within the workspace", "test_native[paths_and_links_cannot_leave_the_workspace]",
        never("Root._relative", "_names")),
    row("download: follows no link",
        "test_native[a_download_never_writes_through_a_link_on_the_host]",
        drop("_Writer._descend", "O_NOFOLLOW")),
    row("download: no special file", UNSAFE_DOWNLOAD, drop("_Writer._begin", "other")),
    row("download: no link that leaves", UNSAFE_DOWNLOAD,
        replace("_Writer._begin", "_leads_out", False)),
    row("download: no set-uid bit", UNSAFE_DOWNLOAD,
        assign("_Writer._create", "mode", Code("OLD | 0o4000"))),
    row("snapshot: no name that leaves", "test_unfit_archive_is_refused_with_its_cause[parent]",
        never("EntryValidator._problem", "is_plain_path"), ANY_PARENT),
    row("snapshot: nothing through a link",
        "test_no_entry_is_ever_given_out_that_passes_through_a_link_or_leaves",
        ANY_PARENT),
    row("snapshot: no device", "test_unfit_archive_is_refused_with_its_cause[device]",
        add("snapshot_file._TYPES", {Code("tarfile.CHRTYPE"): "file"})),
    row("snapshot: no set-uid bit", "test_unfit_archive_is_refused_with_its_cause[set-uid]",
        never("_entry_for", "mode")),
    row("snapshot: no damage goes unnoticed", "test_a_flipped_bit_anywhere_is_refused",
        replace("_Reader._trailer_matches", "_read", Code("OLD and expected"))),
    row("snapshot: no endless map of holes",
        "test_unfit_archive_is_refused_with_its_cause[endless map]",
        skip("read_map", "admit")),
    row("terminal: no string or query", "test_a_terminal_gets_colour_and_no_more",
        never("Output.__init__", "isatty")),
    row("workspace: no set-uid bit in an export", UNSAFE_EXPORT,
        assign("Archive._sanitize", "mode", Code("OLD | member.mode & 0o7000"))),
    row("workspace: no link that leaves in an export", UNSAFE_EXPORT,
        returns("_stays_inside", True)),
    row("workspace: changing owner follows no link",
        "test_a_workspace_changes_owner_without_following_its_links",
        drop("chown_tree", "follow_symlinks")),
    row("workspace: removing follows no link", "test_remove_tree_follows_no_links",
        drop("locked_dirs._FOLDER", "O_NOFOLLOW")),

    # Without user namespaces
    row("landlock: rules on paths", CALLERS_FILES, skip("restrict_self", "_restrict_self")),
    row("landlock: the guest's own rules", f"{CALLERS_PROCESSES}[abi6]",
        skip("confine", "restrict_self")),
    row("landlock: truncation", CALLERS_FILES, define("_EVERYTHING", Code("OLD & ~_TRUNCATE"))),
    row("landlock: ABI 3 or later",
        "test_a_landlock_that_would_let_any_file_be_truncated_is_refused[abi3]",
        never("usable_abi", "abi")),
    row("landlock: chmod", CALLERS_FILES, unwatch("chmod fchmod fchmodat")),
    row("landlock: chown", CALLERS_FILES, unwatch("chown fchownat")),
    row("landlock: utime", CALLERS_FILES,
        unwatch("utimensat"),
        replace("_make_paused_call", "utime", Code("os.chmod('self-test', 0, dir_fd=0)"))),
    row("landlock: extended attributes", CALLERS_FILES, unwatch("setxattr")),
    row("landlock: file flags", CALLERS_FILES, unwatch("ioctl")),
    row("landlock: leases", CALLERS_FILES, drop("syscall_rules._signals", "LEASES")),
    row("landlock: the guest acts only in writable folders", CALLERS_FILES,
        replace("Supervisor._open_writable", "_writable", b"/")),
    row("landlock: signals, by scope", f"{CALLERS_PROCESSES}[abi6]",
        define("_BOTH_SCOPES", SCOPE_ABSTRACT_UNIX_SOCKET)),
    row("landlock: signals, before ABI 6", f"{CALLERS_PROCESSES}[abi5]",
        replace("syscall_rules._signals", "_self_or_notify", ALLOW)),
    row("landlock: signals by pidfd", f"{CALLERS_PROCESSES}[abi5]", unwatch("pidfd_send_signal")),
    row("landlock: F_SETOWN", f"{CALLERS_PROCESSES}[abi5]",
        replace("syscall_rules._signals", "NOTIFY", ALLOW, near="_F_SETOWN")),
    row("landlock: prlimit", f"{CALLERS_PROCESSES}[abi6]", unwatch("prlimit64")),
    row("landlock: setpriority", f"{CALLERS_PROCESSES}[abi6]", unwatch("setpriority")),
    row("landlock: affinity", f"{CALLERS_PROCESSES}[abi6]", unwatch("sched_setaffinity")),
    row("landlock: no signal to the guest", UNHARMED,
        replace("syscall_rules._signals", "PLACEHOLDERS", Code("OLD[1:]"))),
    row("landlock: the guest has a session of its own", UNHARMED,
        assign("LandlockLaunch._make_start", "new_session", False)),
    row("landlock: no listener of the code's own",
        "test_without_namespaces_the_code_cannot_signal_everyone_or_answer_itself",
        unwatch("seccomp")),
    row("landlock: socket files", f"{CALLERS_SOCKETS}[abi-own-False]", unwatch("connect")),
    row("landlock: socket files, on the host's network", f"{CALLERS_SOCKETS}[abi-own-host]",
        replace("_sockets", "_DENIED", ALLOW, near="INTERNET_SOCKET")),
    row("landlock: datagrams to socket files", f"{CALLERS_SOCKETS}[abi-own-False]",
        unwatch("socketpair")),
    row("landlock: abstract sockets",
        "test_the_code_can_listen_on_a_socket_file_but_not_on_a_host_wide_name[abi5]",
        unwatch("bind")),
    row("landlock: UDP and TCP", "test_only_the_hosts_network_reaches_a_listener[abi-own]",
        unwatch("socket")),
    row("landlock: System V IPC", "test_system_v_ipc_is_absent[abi-own]",
        drop("command_filter", "_HOST_WIDE_IPC")),
    row("landlock: a private /dev/shm", "test_shared_memory_is_private[abi-own]",
        add("_ALSO_READABLE", ("/dev/shm",))),
    row("landlock: multiprocessing has /dev/shm", "test_multiprocessing_works[abi-own-fork]",
        replace("_shared_memory", "NOTIFY", ALLOW, near="_O_EXCL")),
    row("landlock: the caller's terminals", TERMINALS,
        assign("_LandlockHooks.confine", "own", Code("self._terminals"))),
    row("landlock: opening for ioctls alone", TERMINALS,
        returns("_deny_ioctl_only_open", Code("then"))),
    row("landlock: no capabilities", "test_the_code_holds_no_privilege[abi-own]",
        KEEP_CAPABILITIES),
    row("landlock: root becomes nobody", LEAVES_ROOT,
        replace("LandlockLaunch._make_start", "other_user", None)),
    row("landlock: no supplementary groups", ROOT_RIGHTS, skip("switch_user", "setgroups")),
    row("landlock: no bounding set", ROOT_RIGHTS, skip("confine", "limit_bounding_set")),
    row("landlock: the guest is not dumpable",
        "test_the_code_cannot_list_its_guests_descriptors[abi-own]",
        skip("confine", "make_undumpable")),
    row("landlock: staying root is reported", LEAVES_ROOT,
        drop("Landlock.check", "_STAYS_ROOT")),
    row("landlock: hide is refused", REFUSED, never("unsupported_folders", "hidden")),
    row("landlock: a writable .git is refused", REFUSED, never("unsupported_folders", "protected")),
    row("landlock: other sandboxes' files",
        "test_the_folder_that_holds_other_sandboxes_cannot_be_shown[abi-own-read]",
        returns("unsupported_scratch_access", {})),
    row("landlock: nothing outlives a killed guest",
        "test_a_guest_that_is_killed_leaves_no_process_where_no_cgroup_holds_them[abi-own]",
        skip("_Broker.__init__", "prctl", near="PR_SET_CHILD_SUBREAPER"),
        skip("ParentDeathPipes.attach")),
    row("landlock: nothing outlives all of hutch's processes",
        "test_the_code_ends_when_the_caller_and_every_helper_are_killed[landlock-run]",
        unwatch("setsid setpgid")),

    # What bubblewrap does not share with native
    row("bubblewrap: IPC namespace", WRAPPED, drop("_ALWAYS", "--unshare-ipc")),
    row("bubblewrap: network namespace", WRAPPED,
        drop("BubblewrapLaunch._prepare", "--unshare-net")),
    row("bubblewrap: seccomp", WRAPPED, skip("confine", "install_filters")),
    row("bubblewrap: the guest is not dumpable",
        "test_the_guest_and_the_kernels_secrets_are_out_of_reach",
        skip("confine", "make_undumpable")),
    row("bubblewrap: a read-only root", "test_only_its_own_folders_are_writable_and_each_is_capped",
        replace("BubblewrapLaunch._prepare", "/", "/dev", near="--remount-ro")),  # which already is
    row("bubblewrap: /proc is masked", "test_the_guest_and_the_kernels_secrets_are_out_of_reach",
        replace("kernel_places", "HIDDEN_IN_PROC", ())),
    row("bubblewrap: .git and hide", "test_a_projects_repositories_and_hidden_paths_are_guarded",
        drop("BubblewrapLaunch._prepare", "guards")),
    row("bubblewrap: private propagation", "test_no_mount_reaches_a_caller_whose_mounts_are_shared",
        skip("drop_root.main", "stop_propagation")),

    # The server
    row("server: only its own user", "test_another_user_gets_only_health[ipv4]",
        replace("RequestGuard._refusal", "_is_own_user", True)),
    row("server: a head's deadline", "test_a_head_has_a_deadline[False]",
        drop("_Connection._await_head", "timeout")),
    row("server: a body's deadline", "test_a_body_has_a_deadline_however_fast_it_began[POST]",
        drop("pace_body", "_BODY_TIMEOUT")),
    row("server: connections", "test_connections_beyond_the_bound_do_not_shut_others_out[silent]",
        returns("Server._is_full", False)),
    row("server: stalled bodies", "test_stalled_bodies_give_way",
        skip("Traffic.supervise", "bodies.evict_stalled")),
    row("server: stalled clients at a stop",
        "test_a_stop_waits_for_a_body_that_is_coming_and_for_no_stalled_client",
        skip("Server.drop_stalled_requests", "_drop_stalled")),
    row("server: unread replies",
        "test_unread_replies_give_way_and_those_that_are_read_arrive_whole[run]",
        always("Budget.try_hold", "_SMALL")),
    row("server: an unread link", "test_a_link_that_reads_nothing_is_sent_little_and_gives_way",
        skip("ServerLink._operate", "_wait_for_room")),
    row("server: JSON values", "test_a_body_of_too_many_values_is_refused_unparsed[/v1/judge]",
        never("hold_body", "count_values")),
    row("server: its log", "test_strangers_cannot_flood_the_log",
        always("_BoundedHandler.emit", "_REPEATS")),
    row("server: a judgement's output", "test_output_is_bounded_in_all_but_is_judged_whole",
        replace("JudgeRun.run", "keep", Code("last"))),

    # Ready modules
    row("ready modules: a seed for each run", "test_each_run_draws_its_own_random_numbers",
        never("ImportRecorder._register_at_fork", "handlers")),

    # Options that were parsed before
    row("options: a changed policy file", "test_a_policy_file_is_read_each_time",
        replace("parse_setup", "names_policy_file", False)),

    # Interruptions and stopped helpers
    row("loop: a stopped template", "test_a_template_that_stays_stopped_is_replaced[native]",
        skip("ForkedLaunch._start", "mark_stalled")),
]
# fmt: on
