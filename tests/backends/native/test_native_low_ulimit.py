def test_code_runs_when_the_callers_own_process_limit_is_lower(ordinary_user):
    caller = (
        "import hutch, resource; resource.setrlimit(resource.RLIMIT_NPROC, (900, 900)); "
        "print(hutch.run('print(1)', backend='native', processes=950).stdout)"
    )
    assert ordinary_user.run("-c", caller).stdout.strip() == "1"
