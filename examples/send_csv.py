"""Sends the rows of a CSV file to a new Kafka topic, as JSON: send_csv.py FILE HOST:PORT TOPIC"""

import csv
import sys

from transactions import create_topics, send_rows

path, server, topic = sys.argv[1:]
with open(path, newline="") as file:
    rows = list(csv.DictReader(file))
create_topics(server, [topic])
send_rows(server, topic, rows)
print(f"sent {len(rows):,} records to {topic}")
