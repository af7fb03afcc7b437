"""The private names of Paddle's on which the suite relies. A new Paddle that lacks one fails here, by name."""

import ast
import inspect
import pkgutil
import re

import pytest

from tests.support import REPOSITORY

FLEET, AUTO = "distributed.fleet", "distributed.auto_parallel"
SHARDING, WRAPPERS = f"{FLEET}.meta_parallel.sharding", f"{FLEET}.meta_optimizers.dygraph_optimizer"
PRIVATE = {
    ":": "_C_ops _legacy_C_ops _pir_ops",
    ":Tensor": (
        "_copy_to _grad_ivar _holder_size _is_initialized _is_shared_buffer_with "
        "_is_shared_underline_tensor_with _local_value _numel _offset _register_backward_hook _setitem_dygraph "
        "_share_buffer_to _slice"
    ),
    "amp:AmpScaler": "_cache_found_inf _found_inf _scale _unscale _update",
    "amp.auto_cast:": "_is_custom_device_bfloat16_supported",
    "base.core:DenseTensor": "_dtype _is_initialized _place _ptr _share_data_with",
    "base.core:ProcessGroup": "_end_coalescing _start_coalescing",
    "base.core:Tracer": "_amp_dtype _amp_level",
    "base.executor:": "_StandaloneExecutor _add_feed_fetch_ops",
    "base.executor:Executor": "_feed_data _pir_feed_data",
    "base.executor:_StandaloneExecutor": "_scope",
    "base.framework:Operator": "_block_attr_id",
    "base.framework:": "_current_expected_place _dygraph_tracer _global_flags _global_flags_",
    "base.framework:Block": "_insert_op _insert_op_without_sync _remove_op _sync_with_cpp _var_recursive",
    "base.framework:Program": "_optimized_guard",
    "device:": "_convert_to_place",
    "distributed:DataParallel": "_layers _reducer",
    "distributed:ParallelEnv": "_device_id",
    "distributed.collective:": "_default_group_name _group_map _init_parallel_env _new_process_group_impl",
    "distributed.communication.group:": "_sync_comm_stream",
    "distributed.parallel:": "_global_parallel_env",
    "distributed.passes.pass_base:PassBase": "_REGISTERED_PASSES",
    f"{AUTO}.api:": "_ShardOptimizer",
    f"{AUTO}.api:DistModel": "_engine _fetch_value _structured_to_parameter_name",
    f"{AUTO}.static.dist_loader:DistributedDataLoader": "_dataloader",
    f"{AUTO}.static.engine:Engine": (
        "_cur_rank _dist_contexts _fwd_main_progs _in_pir_mode _initialize _nranks _parallel _pir_dist_main_progs"
    ),
    f"{AUTO}.static.process_group:ProcessGroup": "_is_instantiate",
    f"{FLEET}:Fleet": "_hcg",
    f"{FLEET}.layers.mpu.mp_ops:": (
        "_c_concat _c_identity _c_lookup_table _c_softmax_with_cross_entropy _c_split _mp_allreduce"
    ),
    f"{FLEET}.meta_optimizers:RawProgramOptimizer": "_set_basic_info",
    f"{FLEET}.meta_optimizers.common:CollectiveHelper": "_init_communicator",
    f"{FLEET}.meta_parallel:PipelineLayer": "_synchronize_shared_weights",
    f"{FLEET}.meta_parallel.meta_parallel_base:MetaParallelBase": "_layers _strategy",
    f"{FLEET}.recompute.recompute:": "_recompute_without_reentrant",
    f"{FLEET}.recompute.recompute_hybrid:": "_HPRecomputeFunction",
    f"{SHARDING}.group_sharded_optimizer_stage2:GroupShardedOptimizerStage2": "_optim _step",
    f"{SHARDING}.group_sharded_stage3:GroupShardedStage3": "_layer _optim _param2buffer _rank _redefine_opt_step",
    f"{WRAPPERS}.dygraph_sharding_optimizer:DygraphShardingOptimizer": "_inner_opt _rank2params",
    f"{WRAPPERS}.hybrid_parallel_optimizer:HybridParallelClipGrad": "_comm_and_clip _global_norm",
    "incubate.distributed.models.moe.moe_layer:": "_local_gather",
    "incubate.distributed.models.moe.utils:": "_assign_pos _number_count",
    "io.dataloader.dataloader_iter:_DataLoaderIterBase": "_dataset",
    "io.dataloader.dataloader_iter:": "_DataLoaderIterMultiProcess _DataLoaderIterSingleProcess",
    "io.dataloader.fetcher:": "_IterableDatasetFetcher _MapDatasetFetcher",
    "nn:Embedding": "_sparse",
    "nn:Layer": "_parameters _sub_layers _transform",
    "nn.attention.sdpa:": "_backend_enabled",
    "nn.clip:": "_squared_l2_norm",
    "nn.functional.flash_attention:": "_select_sdp",
    "nn.layer.norm:_BatchNormBase": "_data_format _epsilon _mean _momentum _use_global_stats _variance",
    "nn.layer.norm:": "_BatchNormBase",
    "optimizer:AdamW": "_apply_decay_param_fun _multi_precision",
    "optimizer:Optimizer": (
        "_accumulators _accumulators_holder _add_accumulator _apply_optimize _auxiliary_vars _create_accumulators "
        "_create_master_weight _create_optimization_pass _grad_clip _learning_rate _master_weights _name _param_groups "
        "_parameter_list _set_auxiliary_var"
    ),
    "pir_utils:": "_switch_to_old_ir_",
    "tensor.creation:": "_to_tensor_non_static",
}
"""By the module or class that has them, under `paddle`."""
NOT_PADDLES = {
    *("_asdict", "_bootstrap", "_current_frames", "_exit", "_getframe", "_handle", "_make", "_replace", "_target"),
    *("_urandom", "_suite_constructed", "_degree", "_partial", "_on_calc_stream", "_get_data"),
    *("_file_openers",),
}
"""Other libraries', our own, the endings of public names, and those of test files that no wheel holds."""
WITHOUT_PADDLE = "checks", "cli", "config", "gate", "report", "schema", "store", "vcs", "redaction.py"
EVERYTHING = {
    path: ast.parse(path.read_bytes()) for path in [*REPOSITORY.glob("suite/**/*.py"), *REPOSITORY.glob("models/*.py")]
}
SOURCES = {path: EVERYTHING[path] for path in EVERYTHING if path.relative_to(REPOSITORY).parts[1] not in WITHOUT_PADDLE}


def has(owner, name):
    """Itself or, for a class, in the instances that it makes."""
    written_in_python = inspect.isclass(owner) and inspect.isfunction(owner.__init__)
    return hasattr(owner, name) or (written_in_python and re.search(rf"\bself\.{name}\b", inspect.getsource(owner)))


@pytest.mark.parametrize("path", PRIVATE)
def test_paddle_has_them(path):
    owner = pkgutil.resolve_name(f"paddle.{path}".replace(".:", ":"))
    assert [name for name in PRIVATE[path].split() if not has(owner, name)] == []


def borrowed(tree):
    """The private names that a file reads or patches, and does not define."""
    used, own, fragments = set(), set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                own.add(name)
            case ast.Attribute(ast.Name("self"), name):
                own.add(name)
            case ast.JoinedStr(parts):
                fragments.update(parts)
            case ast.Attribute(_, name) | ast.alias(name) | ast.Constant(str(name)) if node not in fragments:
                used.add(name)
    return {name for name in used - own if re.fullmatch(r"_[A-Za-z]\w*", name)}


def test_the_list_is_that_of_todays_source():
    listed = set(" ".join(PRIVATE.values()).split())
    unlisted = {path.name: borrowed(tree) - listed - NOT_PADDLES for path, tree in SOURCES.items()}
    assert {file: names for file, names in unlisted.items() if names} == {}, "add them to PRIVATE, or to NOT_PADDLES"
    assert listed - set(re.findall(r"\w+", " ".join(path.read_text() for path in SOURCES))) == set(), "no longer used"


def test_the_insides_of_other_libraries_are_left_alone():
    private_module = re.compile(r"\b(?:hydra|mlflow|omegaconf|pydantic|sqlalchemy)(?:\.\w+)*\._[a-z]\w*")
    found = {name for path in EVERYTHING for name in private_module.findall(path.read_text())}
    found |= {name for path in EVERYTHING.keys() - SOURCES for name in borrowed(EVERYTHING[path])}
    assert found - NOT_PADDLES - {"_global_", "_self_", "_target_", "_KEY", "_mean"} == set()  # Hydra's words; endings
