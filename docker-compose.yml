# A trial stack: generated card payments flow through Kafka into streamkm, watched by Prometheus and Grafana.
services:
  kafka:
    image: apache/kafka:4.4.0
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: ["CMD", "/opt/kafka/bin/kafka-topics.sh", "--bootstrap-server", "kafka:19092", "--list"]
      interval: 5s
      timeout: 15s
      retries: 20

  topics:
    build: .
    command: python examples/transactions.py kafka:19092 --count 0
    depends_on:
      kafka: {condition: service_healthy}

  producer:
    build: .
    command: python examples/transactions.py kafka:19092 --rate 500
    depends_on:
      topics: {condition: service_completed_successfully}

  analyst:
    build: .
    command: python examples/transactions.py kafka:19092 --analyst
    depends_on:
      topics: {condition: service_completed_successfully}

  streamkm:
    build: .
    command: >-
      streamkm run kafka://kafka:19092/payments --key card --time time
      --alerts kafka://kafka:19092/alerts --incidents kafka://kafka:19092/incidents
      --feedback kafka://kafka:19092/verdicts --events - --state /state --metrics 0.0.0.0:9464
    ports: ["127.0.0.1:9464:9464"]
    volumes: ["state:/state"]
    restart: on-failure
    depends_on:
      topics: {condition: service_completed_successfully}

  prometheus:
    image: prom/prometheus:v3.5.0
    command: --config.file=/etc/prometheus/prometheus.yml
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro"]

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/streamkm.json
    volumes: ["./deploy/grafana:/etc/grafana/provisioning:ro"]

volumes:
  kafka:
  state:
