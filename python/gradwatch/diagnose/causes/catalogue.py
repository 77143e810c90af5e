"""The causes, in the order in which they are tested."""

from gradwatch.diagnose.causes.activation_overwritten import ActivationOverwritten
from gradwatch.diagnose.causes.backward_runs_again import BackwardRunsAgain
from gradwatch.diagnose.causes.backward_twice import BackwardTwice
from gradwatch.diagnose.causes.buffer_reused import BufferReused
from gradwatch.diagnose.causes.buffers_broadcast import BuffersBroadcast
from gradwatch.diagnose.causes.cause import Cause
from gradwatch.diagnose.causes.checkpoint_error import CheckpointError
from gradwatch.diagnose.causes.checkpoint_input_written import CheckpointInputWritten
from gradwatch.diagnose.causes.checkpoint_recomputed import CheckpointRecomputed
from gradwatch.diagnose.causes.checkpoints_share_graph import CheckpointsShareGraph
from gradwatch.diagnose.causes.compiled_region import CompiledRegion
from gradwatch.diagnose.causes.cut_by_checkpoint import CutByCheckpoint
from gradwatch.diagnose.causes.cut_by_choice import CutByChoice
from gradwatch.diagnose.causes.cut_by_detach import CutByDetach
from gradwatch.diagnose.causes.cut_by_function import CutByFunction
from gradwatch.diagnose.causes.cut_by_new_tensor import CutByNewTensor
from gradwatch.diagnose.causes.cut_by_no_grad import CutByNoGrad
from gradwatch.diagnose.causes.cut_by_number import CutByNumber
from gradwatch.diagnose.causes.cut_by_numpy import CutByNumpy
from gradwatch.diagnose.causes.cut_by_sampling import CutBySampling
from gradwatch.diagnose.causes.cut_by_weight import CutByWeight
from gradwatch.diagnose.causes.data_rebound import DataRebound
from gradwatch.diagnose.causes.data_write import DataWrite
from gradwatch.diagnose.causes.detached_in_place import DetachedInPlace
from gradwatch.diagnose.causes.expanded_tensor_written import ExpandedTensorWritten
from gradwatch.diagnose.causes.function_view import FunctionView
from gradwatch.diagnose.causes.fused_optimizer import FusedOptimizer
from gradwatch.diagnose.causes.grad_accumulated import GradAccumulated
from gradwatch.diagnose.causes.grad_not_required import GradNotRequired
from gradwatch.diagnose.causes.gradient_cleared import GradientCleared
from gradwatch.diagnose.causes.gradient_without_graph import GradientWithoutGraph
from gradwatch.diagnose.causes.graph_carried_over import GraphCarriedOver
from gradwatch.diagnose.causes.hooks_skip_check import HooksSkipCheck
from gradwatch.diagnose.causes.inference_tensor import InferenceTensor
from gradwatch.diagnose.causes.inference_tensor_written import InferenceTensorWritten
from gradwatch.diagnose.causes.inplace_module import InplaceModule
from gradwatch.diagnose.causes.input_not_required import InputNotRequired
from gradwatch.diagnose.causes.input_not_used import InputNotUsed
from gradwatch.diagnose.causes.inside_pytorch import InsidePytorch
from gradwatch.diagnose.causes.kept_on_ctx import KeptOnCtx
from gradwatch.diagnose.causes.leaf_written import LeafWritten
from gradwatch.diagnose.causes.multi_output_view import MultiOutputView
from gradwatch.diagnose.causes.nan_in_backward import NanInBackward
from gradwatch.diagnose.causes.nan_in_forward import NanInForward
from gradwatch.diagnose.causes.nan_in_update import NanInUpdate
from gradwatch.diagnose.causes.no_grad_view import NoGradView
from gradwatch.diagnose.causes.no_graph import NoGraph
from gradwatch.diagnose.causes.not_a_leaf import NotALeaf
from gradwatch.diagnose.causes.other_weights_stepped import OtherWeightsStepped
from gradwatch.diagnose.causes.overlapping_write import OverlappingWrite
from gradwatch.diagnose.causes.recomputed_other_values import RecomputedOtherValues
from gradwatch.diagnose.causes.recomputed_with_other_inputs import RecomputedWithOtherInputs
from gradwatch.diagnose.causes.running_statistics import RunningStatistics
from gradwatch.diagnose.causes.shards_updated import ShardsUpdated
from gradwatch.diagnose.causes.shared_gradient import SharedGradient
from gradwatch.diagnose.causes.shared_memory import SharedMemory
from gradwatch.diagnose.causes.stale_view import StaleView
from gradwatch.diagnose.causes.storage_refilled import StorageRefilled
from gradwatch.diagnose.causes.uncounted_write import UncountedWrite
from gradwatch.diagnose.causes.unknown import Unknown
from gradwatch.diagnose.causes.view_or_alias import ViewOrAlias
from gradwatch.diagnose.causes.weight_replaced import WeightReplaced
from gradwatch.diagnose.causes.weights_frozen import WeightsFrozen
from gradwatch.diagnose.causes.weights_updated import WeightsUpdated
from gradwatch.diagnose.causes.write_during_backward import WriteDuringBackward
from gradwatch.diagnose.causes.zero_slope import ZeroSlope
from gradwatch.diagnose.evidence.story import Story

CAUSES: list[type[Cause]] = [
    NotALeaf,
    GradNotRequired,
    InputNotRequired,
    WeightReplaced,
    CutByDetach,
    CutByNumber,
    CutByNumpy,
    CutBySampling,
    CutByChoice,
    CutByNewTensor,
    CutByWeight,
    CutByCheckpoint,
    CutByFunction,
    CutByNoGrad,
    GradientWithoutGraph,
    GradientCleared,
    OtherWeightsStepped,
    ZeroSlope,
    WeightsFrozen,
    NoGraph,
    InputNotUsed,
    InferenceTensor,
    InferenceTensorWritten,
    ExpandedTensorWritten,
    OverlappingWrite,
    NanInUpdate,
    NanInForward,
    NanInBackward,
    CheckpointError,
    RecomputedOtherValues,
    RecomputedWithOtherInputs,
    SharedGradient,
    CompiledRegion,
    CheckpointsShareGraph,
    BackwardTwice,
    DetachedInPlace,
    CheckpointInputWritten,
    LeafWritten,
    MultiOutputView,
    FunctionView,
    NoGradView,
    StaleView,
    ShardsUpdated,
    BuffersBroadcast,
    BackwardRunsAgain,
    CheckpointRecomputed,
    StorageRefilled,
    KeptOnCtx,
    HooksSkipCheck,
    SharedMemory,
    DataRebound,
    DataWrite,
    RunningStatistics,
    FusedOptimizer,
    UncountedWrite,
    InsidePytorch,
    Unknown,
    GradAccumulated,
    WriteDuringBackward,
    GraphCarriedOver,
    WeightsUpdated,
    InplaceModule,
    BufferReused,
    ViewOrAlias,
    ActivationOverwritten,
]


def classify(story: Story) -> Cause:
    return next(cause for kind in CAUSES if (cause := kind(story)).applies())
