FROM golang:1.27.5-alpine3.24 AS build
WORKDIR /src
COPY . .
ARG VERSION=dev
# The image uses external PostgreSQL and Temporal servers, so -tags noembed omits the embedded ones.
RUN --mount=type=cache,target=/go/pkg/mod --mount=type=cache,target=/root/.cache/go-build \
    CGO_ENABLED=0 go build -tags noembed -trimpath -ldflags "-s -w -X main.version=${VERSION}" -o /toolgate ./cmd/toolgate

FROM alpine:3.24.1
RUN apk add --no-cache ca-certificates tzdata \
    && addgroup -g 10001 toolgate \
    && adduser -D -u 10001 -G toolgate toolgate \
    && install -d -m 0700 -o toolgate -g toolgate /var/lib/toolgate
COPY --from=build /toolgate /usr/local/bin/toolgate
USER 10001:10001
ENV TOOLGATE_DATA=/var/lib/toolgate
EXPOSE 8787
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["toolgate", "health"]
ENTRYPOINT ["toolgate"]
CMD ["serve", "--listen", "0.0.0.0:8787"]
