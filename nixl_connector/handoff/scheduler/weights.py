"""Which weights an engine runs, as a text that two engines can compare."""

import hashlib
from dataclasses import dataclass, field

MAX_TEXT_CHARS = 200


@dataclass(slots=True)
class Weights:
    """The checkpoint that an engine started from is compared at pairing. This is what has happened since."""

    label: str  # The trainer's word, which vLLM calls the weight version.
    engine: str  # Unique to this engine.
    updates: int = 0  # Since the label last changed.
    is_updating: bool = False
    adapters: dict[str, str] = field(default_factory=dict)  # What each LoRA's name stands for.

    @property
    def mixed(self) -> str:
        """For KV that is not of one set of weights. It equals nothing that another engine can say."""
        return f"mixed weights on {self.engine}"

    def version(self, adapter: str | None = None) -> str:
        if self.is_updating:
            return self.mixed
        text = repr(self.label) + (f" + {self.updates} updates" if self.updates else "")
        if adapter in self.adapters:
            text += f" with LoRA {self.adapters[adapter]}"
        return text if len(text) <= MAX_TEXT_CHARS else hashlib.sha256(text.encode()).hexdigest()

    # Each of these returns whether the KV computed so far has gone out of date.

    def relabel(self, label: str) -> bool:
        if label == self.label:  # Saying it again must not hide an update.
            return False
        self.label, self.updates = label, 0
        return True

    def begin_update(self) -> bool:
        self.is_updating = True
        return True

    def end_update(self) -> bool:
        self.is_updating = False
        self.updates += 1
        return True

    def load_adapter(self, name: str, digest: str | None) -> bool:
        """Without a digest of its content, an adapter is known by how often it has been loaded."""
        before = self.adapters.get(name)
        self.adapters[name] = digest or hashlib.sha256((before or "").encode()).hexdigest()[:16]
        return before not in (None, self.adapters[name])
