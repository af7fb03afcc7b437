import threading

from suite.runtime.sandbox import keeper


def test_the_commands_own_files_are_known_while_another_thread_opens_and_closes_others(tmp_path):
    done = threading.Event()

    def churn():
        while not done.is_set():
            for each in [open(__file__) for _ in range(20)]:  # noqa: PTH123, SIM115
                each.close()

    threading.Thread(target=churn).start()
    try:
        with (tmp_path / "output.txt").open("w"):
            assert all(keeper._open_here(tmp_path) == {"output.txt"} for _ in range(500))
    finally:
        done.set()
