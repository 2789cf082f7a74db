services:
  dev:
    build: .
    stdin_open: true
    tty: true
    shm_size: 8gb # for NCCL
    cap_add: [SYS_ADMIN] # Nsight Compute may not read the GPU's counters without it
    volumes:
      - .:/warpsmith
      - cache:/root/.cache
      - state:/root/.local # tuned configs and logs
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  cache:
  state:
