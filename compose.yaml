services:
  lwt:
    build:
      context: .
      dockerfile: docker/Dockerfile
    ports:
      # Loopback only: the server has no authentication.
      - "127.0.0.1:${LWT_PORT:-8000}:8000"
    volumes:
      - data:/data
    restart: unless-stopped

volumes:
  data:
