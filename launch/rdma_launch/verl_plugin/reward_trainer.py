"""Makes VERL's trainer sleep until its batch is done, and read its rewards from the ledger."""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
import transfer_queue as tq
from tensordict import NonTensorStack, TensorDict

from rdma_launch.errors import name_some
from rdma_launch.protocol import RewardsChosen, emit
from rdma_launch.reward.link import Inbox, over_tcp
from rdma_launch.reward.senders import RewardError
from rdma_launch.verl.metrics import REWARD_FIGURES
from rdma_launch.verl_plugin.reward_ledger import SENT_BY, TIMEOUT_S, Ledger, Received


class TrainerRewards:
    """Stands between the trainer and TransferQueue. `named` says that the job chose the transport, and not `auto`."""

    def __init__(self, inbox: Inbox, reason: str, named: bool, require_rdma: bool) -> None:
        self._inbox, self._reason, self._named, self._require_rdma = inbox, reason, named, require_rdma
        inbox.tolerates_failed_joins = not named
        # The class attributes with which a worker joins the inbox.
        self.worker_settings = {"address": inbox.address, "may_fall_back": not named}
        self._ledger = Ledger(inbox, self._report_routes)
        # By partition and key: the scorer and the response's length, for each sample whose reward is ours.
        self._samples: dict[str, dict[str, tuple[str, int]]] = {}
        self._batch_wait_s: float | None = None
        self._list, self._get = tq.kv_list, tq.kv_batch_get

    def start(self) -> None:
        """Report the transport to the agent, and start taking the workers' messages."""
        emit(RewardsChosen(self._inbox.transport, self._reason))
        self._ledger.start()

    def run_step(self, step: Callable[..., Any], trainer: Any, metrics: Any, timing_raw: dict[str, float]) -> Any:
        """Run VERL's step, and add the figures of its rewards to its metrics."""
        self._ledger.take_figures()  # Validation's are not this step's.
        batch = step(trainer, metrics, timing_raw)
        figures = {self._inbox.transport: 1, "batch_wait_s": self._batch_wait_s, **self._ledger.take_figures()}
        metrics.update({REWARD_FIGURES + name: value for name, value in figures.items() if value is not None})
        return batch

    def time_batch(self) -> None:
        """Note how long after its last reward the trainer has its batch in hand."""
        newest = self._ledger.newest
        self._batch_wait_s = max(time.time() - newest[0], 0) if newest else None

    def sleep(self, buffer: Any, partition: str) -> None:
        """Wait until enough prompts have ended for the replay buffer's next poll to be of use."""
        running = buffer.pending_keys[partition] | buffer.running_keys[partition]
        count = len(running)
        if partition == "train":
            # Group filtering, and a sampler of the user's own, must see each prompt as it ends.
            plain = buffer.filter_groups_metric is None and buffer.train_batch_size
            ended = len(buffer.finished_keys[partition]) + len(buffer.failure_keys[partition])
            count = min(count, buffer.train_batch_size - ended if plain else 1)
        unheard = not running or len(self._inbox.routes) < self._inbox.size
        self._ledger.await_ends(running, max(count, 1), buffer.poll_interval if unheard else TIMEOUT_S)

    def list_samples(self, partition_id: str | None = None) -> Any:
        """Stand in for `kv_list`: note whose rewards are in the ledger, and forget those of samples that have gone."""
        listed = self._list(partition_id)
        for partition in [partition_id] if partition_id else {*self._samples, *(listed or ())}:
            tags, before = (listed or {}).get(partition, {}), self._samples.get(partition, {})
            self._samples[partition] = {
                key: (tag.pop(SENT_BY), tag["response_len"]) for key, tag in tags.items() if SENT_BY in tag
            }
            self._ledger.forget([_session(key) for key in before if key not in tags])
        return listed

    def get_samples(self, keys: Any, partition_id: str, select_fields: Any = None) -> Any:
        """Stand in for `kv_batch_get`: fill in the rewards from the ledger, and get the rest from TransferQueue."""
        keys = [keys] if isinstance(keys, str) else keys
        fields = [select_fields] if isinstance(select_fields, str) else select_fields
        ours = self._samples.get(partition_id, {})
        wanted = [name for name in ("rm_scores", "extra_fields") if fields is None or name in fields]
        scorers = {_session(key): ours[key][0] for key in keys if key in ours} if wanted else {}
        if not scorers:
            return self._get(keys=keys, partition_id=partition_id, select_fields=select_fields)
        arrived = self._ledger.rewards_of(scorers, TIMEOUT_S)
        others = fields and [name for name in fields if name != "rm_scores"]
        data = TensorDict({}, [len(keys)]) if others == [] else self._get(keys, partition_id, others)
        if "rm_scores" in wanted:
            # Padding, and what an agent loop scored itself, lie in TransferQueue as ever.
            rest = [key for key in keys if key not in ours]
            stock = iter(self._get(rest, partition_id, ["rm_scores"])["rm_scores"].unbind() if rest else ())
            rows = [
                _on_last_token(arrived[_session(key)], ours[key][1]) if key in ours else next(stock) for key in keys
            ]
            data["rm_scores"] = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        if "extra_fields" in wanted:
            extras = [
                {**extra, "reward_extra_info": arrived[_session(key)].extras} if key in ours else extra
                for key, extra in zip(keys, data.pop("extra_fields").tolist(), strict=True)
            ]
            data["extra_fields"] = NonTensorStack(*extras)
        return data

    def _report_routes(self) -> None:
        inbox = self._inbox
        if len(inbox.routes) + len(inbox.failed_joins) < inbox.size:
            return
        troubles = []
        if inbox.failed_joins:
            troubles.append(f"{name_some(inbox.failed_joins)} could not connect, and so use VERL's own way")
        if inbox.fallbacks:
            troubles.append(f"{name_some(list(inbox.fallbacks))} use `tcp`: {next(iter(inbox.fallbacks.values()))}")
        one_node = os.environ.get("RDMA_LAUNCH_NUM_NODES") == "1"
        if self._named and (inbox.transport == "collective" or (inbox.transport == "ucx" and not one_node)):
            troubles.append("it opens ports that take any caller, which `auto` does not")
        here = f" on {os.uname().nodename}"
        slow = [name for name, route in inbox.routes.items() if over_tcp(route) and not name.endswith(here)]
        if self._require_rdma and slow:
            troubles.append(f"the job requires RDMA, but the rewards of {name_some(slow)} travel over TCP")
            if self._named and inbox.transport == "ucx":
                raise RewardError(f"{troubles[-1]}. Install a UCX that drives these cards, or write `auto`.")
        reason, routes = "; ".join([self._reason, *troubles]), sorted(set(inbox.routes.values()))
        emit(RewardsChosen(inbox.transport, reason, bool(troubles), routes))


def _session(key: str) -> str:
    """Return the session of a sample. An agent loop may give it several samples, which share its reward."""
    return key.rpartition("_")[0]


def _on_last_token(reward: Received, length: int) -> Any:
    row = torch.zeros(length, dtype=torch.float32)
    row[-1] = reward.score
    return row
