gang:
  inspection:
    page: true  # serve /gang and /gang.json on the scheduler's HTTP server
    history: 20000  # past leases kept for the timeline; one on four workers counts four times
    events-per-second: 200  # under the topic "gang"; the rest are only counted; 0 for none
