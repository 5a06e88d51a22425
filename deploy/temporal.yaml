# Temporal's dynamic configuration for docker-compose.yml.

# The version check sends requests to Temporal's public service.
frontend.enableServerVersionCheck:
  - value: false

# An allowed call runs as one eagerly started workflow task.
system.enableEagerWorkflowStart:
  - value: true

# Limits the history cache: workflows that await approval do not need to be cached.
history.hostLevelCacheMaxSize:
  - value: 16384

# With one matching service, additional partitions only add forwarding overhead.
matching.numTaskqueueReadPartitions:
  - value: 1
matching.numTaskqueueWritePartitions:
  - value: 1
