"""The settings that Inductor gets on CUDA."""

CUDA_SETTINGS = {
    # Kernels that share only a scalar are fused too.
    "score_fusion_memory_threshold": 1,
    # Inductor stores an expression once it is this long. That is in fp32, in front of the cast, and
    # the gradient of the logits must not be.
    "realize_opcount_threshold": 100,
    "realize_acc_reads_threshold": 16,
    # It would move the weights' gradients down to the update. The order that Inductor then picks
    # to mend that brings what the backward pass computes again into the forward.
    "reorder_for_locality": False,
}
