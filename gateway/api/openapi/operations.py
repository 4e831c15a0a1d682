"""Every route, with its types. A test compares this list with what a gateway mounts."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from trunkline.gateway.api.admin import WorkerList, WorkerUrl
from trunkline.gateway.api.responses.routes import Page, Retrieval
from trunkline.protocol import answers, batches, pooling, trainers
from trunkline.protocol.anthropic import MessagesBody
from trunkline.protocol.dashboard import Overview
from trunkline.protocol.native import (
    AbortBody,
    DetokenizeBody,
    GenerateBody,
    LoadAdapterBody,
    NativeSampling,
    TokenizeBody,
    UnloadAdapterBody,
)
from trunkline.protocol.openai import ChatBody, CompletionBody, GenerationBody, Json
from trunkline.protocol.responses import ResponsesBody


@dataclass(frozen=True)
class Operation:
    routes: str  # such as "GET,POST /path /alias"
    summary: str
    answer: Any  # a type, or the media type of what is not JSON
    body: tuple[type[Struct], ...] = ()  # it takes the fields of all of these
    query: type[Struct] | None = None
    form: bool = False  # the body is a multipart form, not JSON
    streams: bool = False
    status: int = 200


class Sampled(Struct):
    sampling_params: NativeSampling | None = None


_RESPONSES = (ResponsesBody, GenerationBody)
_MESSAGES = (MessagesBody, GenerationBody)


def _change(
    paths: str, summary: str, *body: type[Struct], query: type[Struct] | None = None
) -> Operation:
    return Operation(f"POST {paths}", summary, trainers.Changed, body, query)


OPERATIONS = {
    "OpenAI": (
        Operation(
            "POST /v1/chat/completions /invocations",
            "Answer a conversation",
            answers.ChatCompletion,
            (ChatBody,),
            streams=True,
        ),
        Operation(
            "POST /v1/completions",
            "Continue a text",
            answers.Completion,
            (CompletionBody,),
            streams=True,
        ),
        Operation("GET /v1/models", "List the model and its adapters", answers.Models),
        Operation("GET /v1/models/{model}", "Describe one of them", answers.Model),
    ),
    "Pooling": (
        Operation("POST /v1/embeddings", "Embed texts", pooling.Embeddings, (pooling.InputBody,)),
        Operation(
            "POST /v1/rerank /v2/rerank /rerank",
            "Rank documents for a query",
            pooling.Ranking,
            (pooling.RerankBody,),
        ),
        Operation("POST /score /v1/score", "Score pairs", pooling.Scores, (pooling.ScoreBody,)),
        Operation(
            "POST /classify /v1/classify",
            "Classify texts",
            pooling.Classifications,
            (pooling.InputBody,),
        ),
        Operation(
            "POST /pooling /v1/pooling",
            "Get any pooling model's output",
            pooling.PooledList,
            (pooling.InputBody,),
        ),
        Operation(
            "POST /encode",
            "Get that in SGLang's shape",
            pooling.Encoded | list[pooling.Encoded],
            (pooling.EncodeBody,),
        ),
    ),
    "Responses": (
        Operation(
            "POST /v1/responses", "Create a response", answers.Response, _RESPONSES, streams=True
        ),
        Operation(
            "POST /v1/responses/input_tokens",
            "Count a response's input",
            answers.InputTokens,
            _RESPONSES,
        ),
        Operation(
            "GET /v1/responses/{id}",
            "Read a stored response",
            answers.Response,
            query=Retrieval,
            streams=True,
        ),
        Operation("DELETE /v1/responses/{id}", "Delete a stored response", answers.Deleted),
        Operation("POST /v1/responses/{id}/cancel", "End a background response", answers.Response),
        Operation(
            "GET /v1/responses/{id}/input_items",
            "List a stored response's input",
            answers.InputItems,
            query=Page,
        ),
    ),
    "Batches": (
        Operation(
            "POST /v1/files",
            "Upload a batch's input",
            batches.File,
            (batches.UploadForm,),
            form=True,
        ),
        Operation("GET /v1/files", "List files", batches.FileList, query=batches.FilePage),
        Operation("GET /v1/files/{id}", "Describe a file", batches.File),
        Operation("DELETE /v1/files/{id}", "Delete a file", batches.FileDeleted),
        Operation("GET /v1/files/{id}/content", "Download a file", "application/octet-stream"),
        Operation("POST /v1/batches", "Start a batch", batches.Batch, (batches.BatchBody,)),
        Operation("GET /v1/batches", "List batches", batches.BatchList, query=batches.BatchPage),
        Operation("GET /v1/batches/{id}", "Describe a batch", batches.Batch),
        Operation("POST /v1/batches/{id}/cancel", "Cancel a batch", batches.Batch),
    ),
    "Anthropic": (
        Operation(
            "POST /v1/messages", "Answer a conversation", answers.Message, _MESSAGES, streams=True
        ),
        Operation(
            "POST /v1/messages/count_tokens",
            "Count a conversation's tokens",
            answers.InputTokens,
            _MESSAGES,
        ),
    ),
    "SGLang and vLLM": (
        Operation(
            "POST,PUT /generate",
            "Continue a text or ids. `sampling_params` also takes chat's sampling fields. For a "
            "batch, give `text` or `input_ids`, and any other field, a list of values",
            answers.Generated | list[answers.Generated],
            (GenerateBody, Sampled),
            streams=True,
        ),
        Operation(
            "POST /tokenize /v1/tokenize",
            "Turn a `prompt`, or a chat request's `messages`, into ids",
            answers.Tokens,
            (TokenizeBody,),
        ),
        Operation(
            "POST /detokenize /v1/detokenize",
            "Turn ids into text",
            answers.Detokenized,
            (DetokenizeBody,),
        ),
        Operation(
            "POST /abort_request", "End the caller's requests", answers.Success, (AbortBody,)
        ),
        Operation("GET /model_info /get_model_info", "Describe the model", Json),
        Operation("GET /server_info /get_server_info", "Give the settings in effect", Json),
        Operation("GET /load", "Count the requests that run or wait", answers.ServerLoad),
        Operation("GET /version", "Name the release", answers.Version),
    ),
    "Probes": (
        Operation("GET /health /ready /readiness", "200 while a worker steps", answers.Healthy),
        Operation("GET,POST /ping", "200 while a worker steps", answers.Healthy),
        Operation("GET /health_generate", "200 if a token can be generated", answers.Healthy),
        Operation("GET /liveness", "200 while the gateway answers", answers.Healthy),
    ),
    "Monitoring": (
        Operation("GET /metrics", "Give Prometheus's metrics", "text/plain"),
        Operation("GET /dashboard", "Show the dashboard", "text/html"),
        Operation("GET /dashboard/state", "Give the dashboard's figures", Overview),
        Operation("GET /openapi.json", "Give this document", Json),
    ),
    "Admin": (
        Operation("GET /admin/workers", "List the workers", WorkerList),
        Operation("POST /admin/workers/add", "Add a worker", WorkerList, (WorkerUrl,)),
        Operation("POST /admin/workers/remove", "Stop using a worker", WorkerList, (WorkerUrl,)),
        Operation(
            "POST /admin/workers/drain",
            "Make a worker hand on its requests and exit",
            WorkerList,
            (WorkerUrl,),
            status=202,
        ),
        Operation(
            "POST /load_lora_adapter /v1/load_lora_adapter",
            "Serve a LoRA adapter",
            answers.Adapters,
            (LoadAdapterBody,),
        ),
        Operation(
            "POST /unload_lora_adapter /v1/unload_lora_adapter",
            "Stop serving a LoRA adapter",
            answers.Adapters,
            (UnloadAdapterBody,),
        ),
        Operation("GET,POST /flush_cache", "Empty the prefix caches", answers.Success),
        Operation("POST /reset_prefix_cache", "Empty the prefix caches", answers.Success),
    ),
    "Trainers": (
        _change("/update_weights_from_disk", "Load a folder's weights", trainers.FromDisk),
        _change("/init_weights_update_group", "Join a trainer's group", trainers.InitGroup),
        _change("/init_weight_transfer_engine", "Join a trainer's group", trainers.InitTransfer),
        _change("/destroy_weights_update_group", "Leave it", trainers.GroupName),
        _change("/update_weights_from_distributed", "Take a broadcast", trainers.FromDistributed),
        _change("/start_weight_update", "Hold requests for an update in several calls"),
        _change("/update_weights", "Take a broadcast or CUDA IPC handles", trainers.UpdateWeights),
        _change("/finish_weight_update", "Serve that update", trainers.FinishUpdate),
        _change("/update_weights_from_tensor /update_weights_from_ipc", "Refused, as pickles"),
        _change("/update_weight_version", "Name the weights", trainers.NewVersion),
        _change("/pause_generation", "Pause", trainers.PauseBody),
        _change("/pause", "Pause", query=trainers.PauseQuery),
        _change("/continue_generation /resume", "End a pause"),
        _change("/release_memory_occupation", "Free the workers' memory", trainers.Tags),
        _change("/sleep", "Free the workers' memory", query=trainers.SleepQuery),
        _change("/resume_memory_occupation", "Take it back", trainers.Tags),
        _change("/wake_up", "Take it back", query=trainers.Tags),
        Operation(
            "GET /is_paused /is_sleeping /weight_info /get_weight_version",
            "Say how the pool stands",
            trainers.Standing,
        ),
        Operation("GET /get_world_size", "Count all workers' ranks", trainers.WorldSize),
    ),
}
