//go:build !noembed

package main

import "toolgate/internal/embedded"

var startEmbedded = embedded.Start
