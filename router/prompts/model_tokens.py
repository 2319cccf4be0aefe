"""What the router has learnt about finding one model's tokens, and what it reports of that."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from router.engines.rendering.common import TemplateTraits
from router.engines.text import PromptKind
from router.errors import quoted
from router.fleet.worker import Worker
from router.prompts.library import TokenizerSlot
from router.prompts.remote import RemoteTokenizer
from router.prompts.trust import TrustByTenant
from router.prompts.variants import TokenVariants

NOTICES = ("tokens_differ", "tokenizing_failed", "no_tokenizer", "media_unnamed")
_NOTICE_SECONDS = 600.0
_PLAIN_CHAT = PromptKind("chat")


@dataclass(slots=True)
class ModelTokens:
    """One model's sources of tokens, and the trust in each."""

    slot: TokenizerSlot | None
    remote: RemoteTokenizer = field(default_factory=RemoteTokenizer)
    trust: defaultdict[PromptKind, TrustByTenant] = field(
        default_factory=lambda: defaultdict(TrustByTenant)
    )
    variants: TokenVariants = field(default_factory=TokenVariants)
    first_check: asyncio.Task[None] | None = None
    template_differs: bool = False
    """Whether the sample chat differed when a worker last joined."""
    worker_traits: TemplateTraits | None = None
    traits_search: asyncio.Task[None] | None = None
    guessed_at: float = -_NOTICE_SECONDS
    guessed_media_at: float = -_NOTICE_SECONDS

    def has_wrong_template(self, tenant: str, now: float) -> bool:
        """Every API goes through the template, so one that fails the sample chat fails them all."""
        return self.template_differs and self.trust[_PLAIN_CHAT].of(tenant).differs(now)

    def notices(self, worker: Worker, now: float) -> dict[str, str]:
        notices = {}
        lacks_render = self.remote.lacks_render(worker)
        for kind, trust in self.trust.items():
            by_subject = {f"{kind} of the tenant {quoted(t)}": x for t, x in trust.apart.items()}
            for subject, evidence in (by_subject | {str(kind): trust.shared}).items():
                if complaint := evidence.complaint(subject, now, lacks_render):
                    notices["tokens_differ"] = complaint
        if complaint := self.variants.complaint():
            notices["tokens_differ"] = complaint
        if error := self.remote.error(now):
            notices["tokenizing_failed"] = (
                f"Asking for tokens failed ({error}). Check the engine's load, "
                "raise tokenize_seconds, or set --tokenizer."
            )
        elif refusal := self.remote.refusal(now):
            notices["tokenizing_failed"] = (
                f"Workers refused to tokenize {refusal}. The engine's log says why. If it "
                "serves these requests, set --tokenizer, or start vLLM with --enable-scale-out."
            )
        elif worker.engine.events_fix and now - self.guessed_at < _NOTICE_SECONDS:
            notices["no_tokenizer"] = (
                f"Some prompts could not be tokenized, and were routed by their text. {self._fix()}"
            )
        if now - self.guessed_media_at < _NOTICE_SECONDS and lacks_render:
            notices["media_unnamed"] = (
                "It does not give the ids of images, so chats with them are routed by an "
                "estimate. Start vLLM with --enable-scale-out."
            )
        return notices

    def _fix(self) -> str:
        if self.slot and self.slot.error:
            return f"The tokenizer {self.slot.name} cannot be loaded: {self.slot.error}."
        return "Set --tokenizer to the model's hub name or folder."
