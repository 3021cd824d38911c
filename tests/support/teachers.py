"""Tiny students and teachers over bytes, and a loopback server that scores prompts as vLLM does."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SPECIAL = ("<|im_start|>", "<|im_end|>")
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_model(folder, seed, special=SPECIAL, padding=0, window=512, spread=0.1, habit=0.0):
    """With a `habit`, it favours much the same tokens in any context, which a student can learn in a few steps."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=SPECIAL[1], chat_template=TEMPLATE)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(
        vocab_size=len(tokenizer) + padding,
        max_position_embeddings=window,
        initializer_range=spread,
        eos_token_id=tokenizer.eos_token_id,
        **sizes,
    )
    torch.manual_seed(seed)
    model = LlamaForCausalLM(config)
    model.get_input_embeddings().weight.data += habit
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def token_logprobs(model, ids):
    """By plain transformers, for each token but the first."""
    ids = torch.as_tensor(ids)
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(-1, ids[1:, None])[:, 0]


def prompt_logprobs(model, ids):
    """vLLM's form: nothing for the first token, and -9999 for minus infinity."""
    values = token_logprobs(model, ids).clamp(min=-9999).tolist()
    return [None, *({str(token): {"logprob": value}} for token, value in zip(ids[1:], values, strict=True))]


@contextmanager
def teacher_server(folder, name="served", routes=("/v1/models", "/v1/completions", "/detokenize")):
    """Yields the server. A test may change its `model`, and `scored` has the ids of each request."""
    tokenizer = AutoTokenizer.from_pretrained(folder)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(200, {"data": [{"id": name, "max_model_len": window}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if body["model"] != name:
                self.send(404, {"error": {"message": "The model does not exist."}})
            elif self.path == "/detokenize":
                self.send(200, {"prompt": tokenizer.decode(body["tokens"])})
            elif len(body["prompt"]) + body["max_tokens"] > window or max(body["prompt"]) >= vocabulary:
                self.send(400, {"error": {"message": "Over the maximum context length, or out of vocabulary."}})
            else:
                server.scored.append(body["prompt"])
                self.send(200, {"choices": [{"prompt_logprobs": prompt_logprobs(server.model, body["prompt"])}]})

        def send(self, status, body):
            data = json.dumps(body).encode()
            self.send_response(status if self.path in routes else 404)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        server.model, server.scored = AutoModelForCausalLM.from_pretrained(folder), []
        server.url = f"http://127.0.0.1:{server.server_port}"
        window, vocabulary = server.model.config.max_position_embeddings, server.model.config.vocab_size
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
