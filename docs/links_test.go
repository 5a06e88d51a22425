// Package docs tests the manual.
package docs

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	linkPattern        = regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]+))?\)`)
	sourcePathPattern  = regexp.MustCompile("`((?:activities|api|bench|cmd|connectors|e2e|internal|migrations|scripts|worker|workflows)/[a-z0-9_/.]+)`")
	headingPattern     = regexp.MustCompile(`(?m)^#+ (.+)$`)
	punctuationPattern = regexp.MustCompile(`[^\w -]`)
)

func readFile(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func listAnchors(page string) (anchors []string) {
	for _, match := range headingPattern.FindAllStringSubmatch(page, -1) {
		anchors = append(anchors, strings.ReplaceAll(punctuationPattern.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return anchors
}

func TestLinksAndSourcePathsResolve(t *testing.T) {
	pagePaths, err := filepath.Glob("*.md")
	require.NoError(t, err)
	for _, pagePath := range append(pagePaths, "../README.md", "../CHANGELOG.md", "../CONTRIBUTING.md") {
		page := readFile(t, pagePath)
		for _, link := range linkPattern.FindAllStringSubmatch(page, -1) {
			target, anchor := pagePath, link[2]
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(pagePath), link[1])
			}
			if _, err := os.Stat(target); assert.NoError(t, err, pagePath) && anchor != "" {
				assert.Contains(t, listAnchors(readFile(t, target)), anchor, "%s links to %s", pagePath, target)
			}
		}
		for _, match := range sourcePathPattern.FindAllStringSubmatch(page, -1) {
			_, err := os.Stat(filepath.Join("..", match[1]))
			assert.NoError(t, err, pagePath)
		}
	}
}
