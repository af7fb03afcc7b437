# A repository's own suite_conf/project.yaml takes this file's place, and sets keys for all of its cases.
