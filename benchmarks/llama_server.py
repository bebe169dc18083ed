"""llama.cpp's server with a small chat model, which is downloaded from Hugging Face and converted."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import numpy
from huggingface_hub import hf_hub_download

from tests.support.server import eventually, free_port

MODEL = "SmolLM2-135M-Instruct"
# Token 13 is `<jupyter_code>`, with which the template opens a tool call, and token 2 ends the answer. Where a tool
# is required, the server's grammar allows the end only after a call, so this bias forces exactly one.
ONE_TOOL_CALL_BIAS = {"13": 50, "2": 100}

_REPOSITORY = f"HuggingFaceTB/{MODEL}"
_GGUF_REQUIREMENT = "gguf>=0.17,<1"
_TOKENS_PER_SLOT = 2048

# The model's own template leaves tools out. This one puts them after the system text, as most templates do.
_CHAT_TEMPLATE = r"""
{%- for message in messages -%}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') -}}
    {%- if loop.first and tools -%}
        {{- '\n\nYou may call these tools:' -}}
        {%- for tool in tools -%}{{- '\n' + (tool.function | tojson) -}}{%- endfor -%}
    {%- endif -%}
    {%- for call in message.tool_calls or [] -%}
        {{- '<jupyter_code>{"name": "' + call.function.name + '", "arguments": ' -}}
        {{- (call.function.arguments | tojson) + '}<jupyter_output>' -}}
    {%- endfor -%}
    {{- '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}
"""


@dataclass(frozen=True)
class Llama:
    program: Path
    model_file: Path

    @classmethod
    def install(cls, folder: Path) -> "Llama":
        llama = cls(_find_or_install_program(folder / "llama.cpp"), folder / f"{MODEL}.gguf")
        _convert_model(_install_gguf(folder / "packages"), llama.model_file)
        return llama

    @contextmanager
    def serving(self, slots: int) -> Iterator[str]:
        """Yields the address of a new server, since erasing slots would leave the prompts that it keeps in RAM."""
        port, log = free_port(), self.model_file.with_suffix(".log")
        url = f"http://127.0.0.1:{port}"
        command = [self.program, "--model", self.model_file, "--alias", MODEL, "--offline"]
        command += ["--host", "127.0.0.1", "--port", str(port), "--cache-ram", "1024"]
        command += ["--parallel", str(slots), "--ctx-size", str(slots * _TOKENS_PER_SLOT)]
        command += ["--threads", str(len(os.sched_getaffinity(0))), "--flash-attn", "on"]
        # The server reads its options from variables too, and the caller's could change how it caches.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        with log.open("w") as output:
            process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        try:
            eventually(lambda: process.poll() is not None or _is_healthy(url), timeout=120)
            if process.poll() is not None:
                raise RuntimeError(f"llama-server did not start:\n{log.read_text()}")
            yield url
        finally:
            process.kill()
            process.wait()


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        time.sleep(0.1)  # asking often would slow its start
        return False


def _find_or_install_program(prefix: Path) -> Path:
    if found := shutil.which("llama-server"):
        return Path(found)
    if not shutil.which("micromamba"):
        raise RuntimeError("Put llama.cpp's llama-server on PATH, or micromamba, which installs it from conda-forge.")
    command = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(prefix)]
    command += ["--override-channels", "--channel", "conda-forge", "llama.cpp=*=cpu*"]
    if subprocess.run(command, stdout=sys.stderr, timeout=900).returncode:
        raise RuntimeError("micromamba could not install llama.cpp from conda-forge. Put llama-server on PATH.")
    return prefix / "bin" / "llama-server"


def _install_gguf(target: Path) -> Any:
    """Outside the project's environment, since only this part needs it. Returns the module."""
    command = ["uv", "pip", "install", "--quiet", "--python", sys.executable, "--target", str(target)]
    subprocess.run([*command, _GGUF_REQUIREMENT], check=True, timeout=600)
    sys.path.append(str(target))
    try:
        import gguf
    finally:
        sys.path.remove(str(target))
    return gguf


def _convert_model(gguf: Any, model_file: Path) -> None:
    config = json.loads(_download("config.json").read_text())
    writer = gguf.GGUFWriter(model_file, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(_CHAT_TEMPLATE)
    _add_tokenizer(gguf, writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, weights in _bfloat16_tensors(_download("model.safetensors")):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Transformers rotates a head's first half against its second, and llama.cpp rotates neighbouring rows.
            halves = weights.reshape(-1, 2, head_size // 2, config["hidden_size"])
            weights = numpy.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(weights.shape)
        kind = gguf.GGMLQuantizationType.Q8_0 if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(gguf: Any, writer: Any) -> None:
    tokenizer = json.loads(_download("tokenizer.json").read_text())
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if one in special else gguf.TokenType.NORMAL for one in tokens])
    writer.add_token_merges(merges)
    writer.add_add_bos_token(False)


def _bfloat16_tensors(path: Path) -> Iterator[tuple[str, numpy.ndarray]]:
    """NumPy has no bfloat16, which is the upper half of a float32."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = memoryview(file.read())
    header.pop("__metadata__", None)
    for name, tensor in header.items():
        upper_halves = numpy.frombuffer(data[slice(*tensor["data_offsets"])], "<u2")
        yield name, (upper_halves.astype(numpy.uint32) << 16).view(numpy.float32).reshape(tensor["shape"])


def _download(name: str) -> Path:
    return Path(hf_hub_download(_REPOSITORY, name))
