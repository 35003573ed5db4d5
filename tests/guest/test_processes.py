from hutch._guest import processes


def test_a_process_cannot_forge_its_figures_through_its_name():
    status = b"Name:\t\rVmRSS: -99999\nVmRSS:\t      12 kB\n"
    assert processes.kilobytes(status, b"VmRSS:") == 12 * 1024
