#!/usr/bin/env python3
"""Rewrites table.tsv from LiteLLM's table of models: refresh.py [WHEEL]

Without WHEEL, pip downloads the latest. Nothing in the wheel is installed or run.
"""

import json
import re
import subprocess
import sys
import tempfile
import zipfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

TABLE = Path(__file__).with_name("table.tsv")
SOURCE = "litellm/model_prices_and_context_window_backup.json"
HEADER = """\
# {date}
# Written by refresh.py. The figures are from LiteLLM {version} (github.com/BerriAI/litellm),
# copyright (c) 2023 Berri AI, under the MIT licence. Those of the script's TOO_NEW are from their vendor.
# Columns: vendor, model, window, output limit, images, PDFs, prices, long-context prices. `-` is unknown.
# Prices are US dollars for a million tokens: input/output/cache read/cache write.
# Long-context prices start with the size of prompt above which they apply.
"""

# LiteLLM's name for a provider: ours, and a pattern whose group is the model's name.
VENDORS = {
    "anthropic": ("anthropic", r"(claude-.*)"),
    "azure": ("azure", r"azure/([^/]*)"),
    "azure_ai": ("foundry", r"azure_ai/(claude-.*)"),
    "bedrock_mantle": ("bedrock", r"bedrock_mantle/anthropic\.(claude-.*)"),
    "deepseek": ("deepseek", r"deepseek/(.*)"),
    "gemini": ("gemini", r"gemini/((?:gemini|gemma)-.*)"),
    "groq": ("groq", r"groq/(.*)"),
    "mistral": ("mistral", r"mistral/(.*)"),
    "openai": ("openai", r"([^/]*)"),
    "openrouter": ("openrouter", r"openrouter/(.*)"),
    "vertex_ai-anthropic_models": ("vertex", r"vertex_ai/(claude-[^@]*)"),
    "xai": ("xai", r"xai/(.*)"),
}
# Models that LiteLLM lacks, each with an older one for which the vendor lists the same figures.
TOO_NEW = {
    "claude-opus-5-6": "claude-opus-5-5",
    "claude-sonnet-5-6": "claude-sonnet-5-5",
}
COSTS = [
    "input_cost_per_token",
    "output_cost_per_token",
    "cache_read_input_token_cost",
    "cache_creation_input_token_cost",
]
SNAPSHOT = re.compile(r"-(\d{8}|\d{4}-\d\d-\d\d|latest)$")

Entry = dict[str, Any]
Rows = dict[tuple[str, str], list[str]]


def rates(costs: list[float | None]) -> str:
    return "/".join(f"{cost * 1e6:.6g}" if cost else "-" for cost in costs)


def prices(entry: Entry) -> list[str]:
    """The usual prices and those for long contexts. LiteLLM writes 0 for some that it lacks."""
    usual = [entry.get(name) for name in COSTS]
    tiers = re.findall(r"\binput_cost_per_token_above_(\d+)k_tokens\b", " ".join(entry))
    if not all(usual[:2]) or len(tiers) > 1 or "tiered_pricing" in entry:
        return ["-", "-"]
    if not tiers:
        return [rates(usual), "-"]
    long = [
        entry.get(f"{name}_above_{tiers[0]}k_tokens", entry.get(name)) for name in COSTS
    ]
    return [rates(usual), f"{tiers[0]}000/{rates(long)}"]


def row(vendor: str, entry: Entry) -> list[str]:
    sizes = [entry["max_input_tokens"], entry.get("max_output_tokens")]
    # Berth reaches Gemini through Chat Completions, where it is not known to take files.
    pdfs = vendor != "gemini" and entry.get("supports_pdf_input")
    abilities = [entry.get("supports_vision"), pdfs]
    return [
        *(str(int(size)) if size else "-" for size in sizes),
        *({True: "yes", False: "no", None: "-"}[ability] for ability in abilities),
        *prices(entry),
    ]


def rows(entries: dict[str, Entry]) -> Rows:
    found: Rows = {}
    for key, entry in entries.items():
        is_chat = entry.get("mode") in ("chat", "responses") and entry.get(
            "max_input_tokens"
        )
        if is_chat and entry.get("litellm_provider") in VENDORS:
            vendor, pattern = VENDORS[entry["litellm_provider"]]
            if match := re.fullmatch(pattern, key):
                found[vendor, match[1]] = row(vendor, entry)
    for new, old in TOO_NEW.items():
        for vendor in ("anthropic", "bedrock"):
            found.setdefault((vendor, new), found[vendor, old])
    return {key: cells for key, cells in found.items() if not is_implied(*key, found)}


def is_implied(vendor: str, model: str, found: Rows) -> bool:
    """Whether a lookup that missed this row would fall back to an equal one."""
    undated = SNAPSHOT.sub("", model)
    if undated != model and (vendor, undated) in found:
        return found[vendor, undated] == found[vendor, model]
    maker = {"azure": "openai", "foundry": "anthropic", "vertex": "anthropic"}.get(
        vendor, ""
    )
    return undated == model and found.get((maker, model)) == found[vendor, model]


def download(folder: str) -> Path:
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    subprocess.run(
        [*pip, "--only-binary=:all:", "--dest", folder, "litellm"], check=True
    )
    return next(Path(folder).glob("*.whl"))


def main() -> None:
    if len(sys.argv) > 2 or not all(name.endswith(".whl") for name in sys.argv[1:]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        wheel = Path(sys.argv[1]) if sys.argv[1:] else download(folder)
        with zipfile.ZipFile(wheel) as archive:
            found = rows(json.loads(archive.read(SOURCE)))
    header = HEADER.format(
        date=datetime.now(UTC).date(), version=wheel.name.split("-")[1]
    )
    lines = ("\t".join([*key, *cells]) + "\n" for key, cells in sorted(found.items()))
    TABLE.write_text(header + "".join(lines))
    print(f"Wrote {len(found)} models to {TABLE}")


if __name__ == "__main__":
    main()
