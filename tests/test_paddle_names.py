"""Paddle's private names that the source uses. A new Paddle that lacks one fails here, by name."""

import ast
import inspect
import pkgutil
import re

from tests.support import REPOSITORY

FLEET, AUTO = "distributed.fleet", "distributed.auto_parallel"
SHARDING = f"{FLEET}.meta_parallel.sharding"
MOE = "incubate.distributed.models.moe"
PRIVATE = {
    "": "_C_ops _legacy_C_ops",
    "Tensor": "_clear_data _grad_ivar _is_initialized _is_shared_buffer_with _local_value _share_buffer_to _slice",
    "amp:AmpScaler": "_cache_found_inf _found_inf _scale _unscale _update",
    "amp.auto_cast:": "_is_custom_device_bfloat16_supported",
    "base.core:DenseTensor": "_dtype _place _ptr",
    "base.core:ProcessGroup": "_end_coalescing _start_coalescing",
    "base.core:Tracer": "_amp_dtype _amp_level",
    "base.framework:": "_dygraph_tracer",
    "base.framework:Block": "_insert_op _remove_op _sync_with_cpp _var_recursive",
    "base.framework:Program": "_optimized_guard",
    "device:": "_convert_to_place",
    "distributed:DistModel": "_engine _fetch_value _structured_to_parameter_name",
    "distributed:ParallelEnv": "_device_id",
    "distributed.collective:": "_default_group_name _group_map _init_parallel_env _new_process_group_impl",
    "distributed.parallel:": "_global_parallel_env",
    "distributed.passes.pass_base:PassBase": "_REGISTERED_PASSES",
    f"{AUTO}.api:": "_ShardOptimizer",
    f"{AUTO}.static.engine:Engine": "_cur_rank _dist_contexts _parallel",
    f"{AUTO}.static.process_group:ProcessGroup": "_is_instantiate",
    f"{FLEET}:Fleet": "_hcg",
    f"{FLEET}.layers.mpu.mp_ops:": "_c_concat _c_identity _c_lookup_table _c_softmax_with_cross_entropy _c_split "
    "_mp_allreduce",
    f"{FLEET}.meta_optimizers.common:CollectiveHelper": "_init_communicator",
    f"{FLEET}.meta_optimizers.dygraph_optimizer:HybridParallelOptimizer": "_inner_opt _step",
    f"{FLEET}.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer:HybridParallelClipGrad": "_comm_and_clip "
    "_global_norm",
    f"{FLEET}.meta_optimizers.dygraph_optimizer:DygraphShardingOptimizer": "_rank2params",
    f"{FLEET}.meta_optimizers.meta_optimizer_base:MetaOptimizerBase": "_set_basic_info",
    f"{FLEET}.meta_parallel:PipelineLayer": "_synchronize_shared_weights",
    f"{FLEET}.meta_parallel:PipelineParallel": "_layers _strategy",
    f"{FLEET}.recompute.recompute:": "_recompute_without_reentrant",
    f"{FLEET}.recompute.recompute_hybrid:": "_HPRecomputeFunction",
    f"{SHARDING}.group_sharded_optimizer_stage2:GroupShardedOptimizerStage2": "_optim",
    f"{SHARDING}.group_sharded_stage3:GroupShardedStage3": "_layer _optim _param2buffer _rank _redefine_opt_step",
    f"{MOE}.moe_layer:": "_local_gather",
    f"{MOE}.utils:": "_assign_pos _number_count",
    "io.dataloader.dataloader_iter:": "_DataLoaderIterMultiProcess _DataLoaderIterSingleProcess",
    "io.dataloader.fetcher:": "_IterableDatasetFetcher _MapDatasetFetcher",
    "nn:BatchNorm2D": "_data_format _epsilon _mean _momentum _variance",
    "nn:Embedding": "_sparse",
    "nn:Layer": "_parameters _sub_layers",
    "nn.clip:": "_squared_l2_norm",
    "nn.layer.norm:": "_BatchNormBase",
    "optimizer:AdamW": "_apply_decay_param_fun",
    "optimizer:Optimizer": "_accumulators _accumulators_holder _add_accumulator _apply_optimize _auxiliary_vars "
    "_create_accumulators _create_master_weight _create_optimization_pass _grad_clip _learning_rate _master_weights "
    "_name _param_groups _parameter_list _set_auxiliary_var",
}
"""By the module, or `module:Class`, that holds them."""
NOT_PADDLES = {
    *("_asdict", "_bootstrap", "_current_frames", "_exit", "_getframe", "_handle", "_make", "_replace", "_target"),
    *("_urandom", "_suite_constructed", "_degree", "_on_calc_stream", "_get_data"),
}
"""The standard library's, our own, the endings of public names, and those of test files that no wheel holds."""
WITHOUT_PADDLE = "checks", "cli", "config", "gate", "report", "schema", "store", "vcs", "redaction.py"
SOURCES = {
    path: ast.parse(path.read_bytes())
    for path in [*REPOSITORY.glob("suite/**/*.py"), *REPOSITORY.glob("models/*.py")]
    if path.relative_to(REPOSITORY).parts[1] not in WITHOUT_PADDLE
}


def has(owner, name):
    """An instance's attribute shows only in the source of its class."""
    try:
        found = pkgutil.resolve_name(f"paddle.{owner}" if ":" in owner else f"paddle:{owner}")
    except (ImportError, AttributeError):
        return False
    if hasattr(found, name):
        return True
    classes = [each for each in getattr(found, "__mro__", ()) if inspect.isfunction(vars(each).get("__init__"))]
    return any(re.search(rf"self\.{name}(: .*)? = ", inspect.getsource(each)) for each in classes)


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


def test_paddle_has_every_private_name_that_the_source_uses():
    missing = [(owner, name) for owner, names in PRIVATE.items() for name in names.split() if not has(owner, name)]
    assert missing == []


def test_paddle_has_every_inner_module_that_the_source_imports_from():
    nodes = [node for tree in SOURCES.values() for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    imported = {(f"{n.module[7:]}:", each.name) for n in nodes if n.module.startswith("paddle.") for each in n.names}
    missing = [each for each in imported if not (has(*each) or has(f"{each[0][:-1]}.{each[1]}:", "__name__"))]
    assert missing == []


def test_a_name_that_paddle_lacks_is_noticed():
    assert not has("optimizer:Optimizer", "_gone") and not has("gone:", "_name") and not has("nn:Gone", "_name")


def test_the_list_is_that_of_todays_source():
    listed = set(" ".join(PRIVATE.values()).split())
    unlisted = {path.name: borrowed(tree) - listed - NOT_PADDLES for path, tree in SOURCES.items()}
    assert {file: names for file, names in unlisted.items() if names} == {}, "add them to PRIVATE, or to NOT_PADDLES"
    assert listed - set(re.findall(r"\w+", " ".join(path.read_text() for path in SOURCES))) == set(), "no longer used"
