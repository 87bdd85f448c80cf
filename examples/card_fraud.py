"""Card fraud detection over Kafka, before and after analysts' labels. Start a broker with `make kafka` first."""

import itertools
import subprocess
import sys
import tempfile
import uuid

from transactions import TOPICS, consume_rows, create_topics, label_alerts, send_rows

from streamkm.samples import generate_payments

PAYMENTS_PER_ROUND = 30_000

server = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:9092"
topics = {name: f"{name}-{uuid.uuid4().hex[:6]}" for name in TOPICS}
urls = {name: f"kafka://{server}/{topic}" for name, topic in topics.items()}
create_topics(server, topics.values())
payment_stream = generate_payments()


def run_round(name, state_directory):
    """Send the next payments, score them with `streamkm run`, and label the resulting alerts."""
    batch, true_labels = zip(*itertools.islice(payment_stream, PAYMENTS_PER_ROUND), strict=True)
    send_rows(server, topics["payments"], batch)
    command = f"run {urls['payments']} --until-end --key card --time time --state {state_directory}"
    command += f" --alerts {urls['alerts']} --incidents {urls['incidents']} --feedback {urls['verdicts']}"
    subprocess.run([sys.executable, "-m", "streamkm", *command.split()], check=True)
    alerts = consume_rows(server, topics["alerts"], consumer_timeout_ms=1000)
    feedback_rows = list(label_alerts(alert for alert in alerts if alert["id"] >= batch[0]["id"]))
    send_rows(server, topics["verdicts"], feedback_rows)
    detected_count = sum(row["label"] for row in feedback_rows)
    false_alert_count = len(feedback_rows) - detected_count
    print(f"{name}: {detected_count} of {sum(true_labels)} frauds caught, {false_alert_count} false alerts")


with tempfile.TemporaryDirectory() as directory:
    run_round("before any verdict", directory)
    run_round("with verdicts", directory)
cases = {row["incident_id"]: row for row in consume_rows(server, topics["incidents"], consumer_timeout_ms=1000)}
print("the largest of the latest cases:")
for case in sorted(list(cases.values())[-20:], key=lambda case: -case["alerts"])[:3]:
    print(f"  {case['text']}")
