"""Why a node keeps a tensor."""

from gradwatch.diagnose.source import names
from gradwatch.trace.model import CHECKPOINT_OP, KeptAs, Node, Save


def reason(node: Node, save: Save) -> str:
    """The key of the sentence that says so."""
    stem, slot = names.stem(node).lower(), save.slot
    dtype = names.dtype_name(save.region.dtype)
    if save.kept_as is KeptAs.REREAD or (save.call and save.call.op == CHECKPOINT_OP):
        return "reread"
    if stem == "compiledfunction":
        return "compiled"
    if save.call and save.call.op.endswith(".apply"):
        return "custom"
    if slot.startswith("running_"):
        return "unread" if save.unread else "statistics"
    if (dtype == "bool" or "int" in dtype) and stem not in ("div", "pow"):
        return "factor" if stem == "mul" else "index"
    if stem in ("relu", "leakyrelu", "sigmoid", "tanh", "exp", "softmax") or (stem, slot) == (
        "pow",
        "self",
    ):
        return stem
    # Only a linear layer is sure to have its weight on the right.
    is_linear = save.call and save.call.op == "linear"
    is_weight = slot in ("mat2", "vec") if is_linear else stem == "addmm" and save.memory.parameter
    if (slot == "weight" and "loss" not in stem) or is_weight:
        return "weight"
    if is_linear or stem in ("convolution", "addmm"):
        return "layer_input"
    if stem in ("mul", "mm", "bmm", "mv", "dot"):
        return "factor"
    return "result" if save.is_result else "input"
