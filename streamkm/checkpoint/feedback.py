"""Maps a detector's alerts, verdicts and suppression rules to their stored structs, and back."""

from streamkm.anomaly.feedback.examples import EXAMPLE, MAX_ALERT_COUNT, MAX_BACKGROUND_COUNT, ExampleBuffer, LabelStore
from streamkm.anomaly.feedback.feedback import Feedback, TrustedGroup
from streamkm.anomaly.feedback.rules import SuppressionRule
from streamkm.checkpoint.mapping import from_struct, from_table, to_struct, to_table
from streamkm.checkpoint.stored import detector as stored


def store_feedback(feedback: Feedback) -> stored.Feedback:
    return to_struct(
        stored.Feedback,
        feedback,
        alerts=_store_examples(feedback.alerts),
        background=_store_examples(feedback.background),
        labels=to_struct(stored.Labels, feedback.labels, examples=to_table(feedback.labels.examples)),
        trusted=[
            stored.TrustedGroup(**each.group, rule=to_struct(stored.SuppressionRule, each.rule))
            for each in feedback.trusted.values()
        ],
        dismissal_rules=[to_struct(stored.SuppressionRule, rule) for rule in feedback.dismissal_rules],
        initial_rules=[to_struct(stored.SuppressionRule, rule) for rule in feedback.initial_rules],
    )


def restore_feedback(struct: stored.Feedback) -> Feedback:
    return from_struct(
        Feedback,
        struct,
        alerts=_restore_examples(struct.alerts, MAX_ALERT_COUNT),
        background=_restore_examples(struct.background, MAX_BACKGROUND_COUNT),
        labels=from_struct(LabelStore, struct.labels, examples=from_table(struct.labels.examples, EXAMPLE)),
        trusted={
            each.id: TrustedGroup(
                {"id": each.id, "alerts": each.alerts, "first": each.first, "last": each.last},
                from_struct(SuppressionRule, each.rule),
            )
            for each in struct.trusted
        },
        dismissal_rules=[from_struct(SuppressionRule, rule) for rule in struct.dismissal_rules],
        initial_rules=[from_struct(SuppressionRule, rule) for rule in struct.initial_rules],
    )


def _store_examples(buffer: ExampleBuffer) -> stored.Examples:
    raw, examples = buffer.get_rows()
    return stored.Examples(raw, to_table(examples), buffer.dropped_count + buffer.count - len(raw))


def _restore_examples(struct: stored.Examples, max_count: int) -> ExampleBuffer:
    examples = from_table(struct.examples, EXAMPLE)
    return ExampleBuffer(max_count, struct.raw, examples, len(examples), struct.dropped_count)
