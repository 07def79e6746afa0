"""What `--quick` and `--brief` run."""

import re

# `--quick` chooses a test if its id holds one of these.
QUICK = (
    # Whole files that need no kernel, or share one.
    "base/test_log.py", "base/test_patching.py", "cli/test_check_analysis.py",
    "ipython/test_extension.py", "monitor/test_schema.py", "namespace/test_reading_code.py",
    "serialize/test_errors.py", "serialize/test_handles.py", "serialize/test_iterative.py",
    "serialize/test_spans.py", "state/modules/test_changes.py", "state/test_delivery.py",
    "state/test_settings.py", "system/", "test_public_surface.py", "pools/test_pools.py",
    "test_docs.py::test_the_reference", "test_docs.py::test_links",
    # A few from each other package.
    "test_devices.py::test_transport", "test_devices.py::test_landing_index",
    "test_devices.py::test_exportable", "test_ui.py::test_widget_answers",
    "test_modules.py::", "workers/test_surroundings.py",
    "test_file.py::test_version_1", "test_background.py::test_a_failure",
    *(f"{notebook}-spawn]" for notebook in (
        "parity/dataset_class_in_cell", "parity/process_subclass_global_queues",
        "parity/logger_configured_in_notebook", "own/kinds_of_class",
        "exact/own_module_configured_by_call", "exact/run_magic_twice",
        "monitor/pool_worker_crashes", "monitor/worker_output_lands_in_the_cell",
        "single_process/stuck_pool_is_handed_over", "spawn_safe/writes_importable_module",
        "spawn_safe/setup_runs_once_in_every_worker",
    )),
)  # fmt: skip


def is_quick(test_id):
    return any(part in test_id for part in QUICK) and "[forkserver" not in test_id


# What `--brief` leaves out. Each repeats a test that stays: under another start method, with other
# random cases, or on a cluster. Or it is a demo or a long trial, whose parts have their own tests.
REPEATS = re.compile(
    r"""[\[-]forkserver[\]-]
    | test_notebook\[(parity|beyond|like_a_cell|exact|own)/.*-fork\]
    | right_or_warned\[[1-9] | as_without_mpnb\[[1-9] | test_kills.py.*\[(imap|submits|joblib)
    | four_cases_of_five | same_results\[installed-before
    | on_a_cluster\[(?!.*(logger_configured|task_tensor|global_lock|own_module|folder_deleted))
    | test_a_lost_kernel_ends_the_other_node\[1 | test_ddp_ranks_share | test_the_code_about_launch
    | test_digits_learns | test_model_service_loads | test_repetition.py::test_pools_and_epochs
    """,
    re.VERBOSE,
)
