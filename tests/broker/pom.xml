<?xml version="1.0" encoding="UTF-8"?>
<!-- Declares the jars of an Apache Kafka broker, which Maven downloads for the tests. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>streamkm</groupId>
  <artifactId>test-broker</artifactId>
  <version>1</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka_2.13</artifactId>
      <version>4.4.0</version>
    </dependency>
    <dependency>
      <groupId>org.apache.logging.log4j</groupId>
      <artifactId>log4j-slf4j-impl</artifactId>
      <version>2.26.1</version>
    </dependency>
  </dependencies>
  <build>
    <plugins>
      <plugin>
        <artifactId>maven-enforcer-plugin</artifactId>
        <version>3.7.0</version>
        <configuration>
          <rules>
            <requireJavaVersion><version>25</version></requireJavaVersion>
            <requireMavenVersion><version>3.10</version></requireMavenVersion>
          </rules>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
