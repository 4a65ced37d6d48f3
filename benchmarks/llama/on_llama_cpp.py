"""The same model in llama.cpp, written as a GGUF file and quantised by llama.cpp itself."""

import ctypes
import logging
import os

import gguf
import llama_cpp as lib
import numpy as np
import workload as W

FORMATS = {
    32: lib.LLAMA_FTYPE_ALL_F32,
    16: lib.LLAMA_FTYPE_MOSTLY_BF16,
    8: lib.LLAMA_FTYPE_MOSTLY_Q8_0,
    4: lib.LLAMA_FTYPE_MOSTLY_Q4_0,
}
TENSORS = {
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "o": "attn_output",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
}


def write_model(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(W.CONTEXT)
    writer.add_embedding_length(W.WIDTH)
    writer.add_block_count(W.LAYERS)
    writer.add_feed_forward_length(W.HIDDEN)
    writer.add_head_count(W.HEADS)
    writer.add_head_count_kv(W.GROUPS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_dimension_count(W.HEAD)
    writer.add_vocab_size(W.VOCAB)
    writer.add_tokenizer_model("none")
    gain = np.ones(W.WIDTH, np.float32)
    writer.add_tensor("token_embd.weight", W.normal(W.VOCAB, W.WIDTH))
    writer.add_tensor("output_norm.weight", gain)
    for layer in range(W.LAYERS):
        for name, shape in W.MATRICES.items():
            writer.add_tensor(f"blk.{layer}.{TENSORS[name]}.weight", W.normal(*shape))
        for name in "attn_norm", "ffn_norm":
            writer.add_tensor(f"blk.{layer}.{name}.weight", gain)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load_model(bits, folder):
    lib.llama_backend_init()
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    whole, narrow = folder / "whole.gguf", folder / f"{bits}.gguf"
    if not whole.exists():
        write_model(whole)
    options = lib.llama_model_quantize_default_params()
    options.ftype, options.pure = FORMATS[bits], True
    assert lib.llama_model_quantize(bytes(whole), bytes(narrow), ctypes.byref(options)) == 0
    return lib.llama_model_load_from_file(bytes(narrow), lib.llama_model_default_params())


def new_context(model, fused_attention, conversations=1):
    options = lib.llama_context_default_params()
    options.n_ctx, options.n_seq_max = conversations * W.CONTEXT, conversations
    options.flash_attn_type = fused_attention
    options.n_threads = options.n_threads_batch = len(os.sched_getaffinity(0))
    return lib.llama_init_from_model(model, options)


def time_batch(model, fused_attention):
    context = new_context(model, fused_attention, len(W.LENGTHS))
    batch = lib.llama_batch_init(W.CONTEXT, 0, 1)

    def decode(entries, wants_logits):
        for n, (conversation, token, position) in enumerate(entries):
            batch.token[n], batch.pos[n], batch.logits[n] = token, position, wants_logits
            batch.n_seq_id[n], batch.seq_id[n][0], batch.n_tokens = 1, conversation, n + 1
        assert lib.llama_decode(context, batch) == 0

    def run_each(tokens, starts):
        decode(zip(range(len(tokens)), tokens.tolist(), starts.tolist(), strict=True), True)

    decode([(n, 0, at) for n, length in enumerate(W.LENGTHS) for at in range(length)], False)
    speed = W.batch_speed(run_each)
    lib.llama_batch_free(batch)
    lib.llama_free(context)
    return speed


def time_round(model, fused_attention):
    context = new_context(model, fused_attention)

    def run(tokens, start):
        lib.llama_memory_seq_rm(lib.llama_get_memory(context), 0, start, -1)
        batch = lib.llama_batch_get_one(tokens.ctypes.data_as(lib.llama_token_p), len(tokens))
        assert lib.llama_decode(context, batch) == 0

    run(np.zeros(W.DEEP, np.int32), 0)
    speeds = W.speeds(run)
    lib.llama_free(context)
    return speeds


def prepare(bits, folder):
    """A function that times one round, and keeps the better of llama.cpp's two attentions."""
    model = load_model(bits, folder)

    def best():
        rounds = [time_round(model, fused) | time_batch(model, fused) for fused in (0, 1)]
        return {job: max(speeds[job] for speeds in rounds) for job in W.JOBS}

    return best
