"""A sandbox is a throw-away mirror of the machine's files. Each launch runs in one, so that nothing it writes lasts.

The controller clones the repository into it (`keeper`). A worker's calls are led there (`calls`, `libraries`), and copy
any other folder on their first write to it (`files`). The kernel refuses what cannot be led there (`landlock`).
"""
