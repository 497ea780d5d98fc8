"""What a job would download on nodes that are offline."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rdma_launch.findings import Finding
from rdma_launch.job.hub import OFFLINE_VARIABLES, hub_cache, hub_models, snapshot
from rdma_launch.job.load import LoadedJob
from rdma_launch.job.staged import data_urls
from rdma_launch.site_file import Site

_ON = "(?i:1|on|yes|true)"
_FIX = "Run `rdma-launch fetch` on this job, from a host that is online."
_MAY_STAGE = r"HF_|HUGGING|CACHE|download|\bsource\b|(^|[\s;&])\.\s|\b(module|ml|cp|rsync|python3?|bash)\b|\.(py|sh)\b"


def offline_problems(loaded: LoadedJob, site: Site) -> Iterator[Finding]:
    job, variables = loaded.job, loaded.variables(site)
    setup = "\n".join(job.setup)
    switches = (
        name
        for name in OFFLINE_VARIABLES[:2]
        if re.fullmatch(_ON, variables.get(name, "")) or re.search(rf"""\b{name}=["']?{_ON}\b""", setup)
    )
    if not (switch := next(switches, None)):
        return
    certain = job.preflight and not re.search(_MAY_STAGE, re.sub("|".join(OFFLINE_VARIABLES), "", setup))
    cache = hub_cache(variables, loaded.folder)
    for model in hub_models(loaded):
        if not snapshot(model, cache):
            # VERL opens a critic or a reward model only when it is turned on.
            needed = certain and model.key.startswith(("actor_rollout_ref.model.", "model."))
            message = f"`{model.key}`: the nodes are offline ({switch}), and {model.name} is not in {cache}"
            yield model.place.problem(message, _FIX, "error" if needed else "warning")
    for _, item in data_urls(loaded.verl):
        # The switch is about the Hub. A server of the site's own may still answer.
        severity = "error" if certain and str(item.content).startswith("hf://") else "warning"
        yield item.place.problem(f"the nodes are offline ({switch}), and this data is not fetched", _FIX, severity)
