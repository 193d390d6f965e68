"""The options that `octavo generate` and `octavo score` share."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from octavo._cli.prompt_files import FileFormat
from octavo._kv_dtypes import KV_DTYPES

if TYPE_CHECKING:
    _KvDTypeName = str
else:
    _KvDTypeName = Literal[KV_DTYPES]

Model = Annotated[
    str | None,
    typer.Option(
        "--model", "-m", help="A Hugging Face name or a folder. [default: SmolLM2-135M-Instruct]"
    ),
]
Files = Annotated[
    list[str] | None,
    typer.Option(
        "--file",
        "-f",
        metavar="PATH",
        help="Prompts as text, JSON Lines (an OpenAI batch too), JSON or CSV; - is stdin.",
    ),
]
Format = Annotated[
    FileFormat | None,
    typer.Option(help="How to read --file. [default: by its suffix and content]"),
]
DType = Annotated[
    Literal["float32", "bfloat16", "float16"] | None,
    typer.Option(help="The weights' type. [default: the checkpoint's; bfloat16 on a GPU]"),
]
KvDType = Annotated[
    _KvDTypeName | None, typer.Option(help="The cache's type. [default: that of the weights]")
]
