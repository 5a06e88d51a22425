package console

import (
	"crypto/sha256"
	"embed"
	"fmt"
	"html/template"
	"io/fs"
	"mime"
	"net/http"
	"path"
	"sync"

	"toolgate/api/route"
	"toolgate/internal/platform/apierror"
)

//go:embed assets templates
var embeddedFiles embed.FS

// loadTemplates parses the templates on first use, so that other commands of the binary start faster.
var loadTemplates = sync.OnceValue(func() *template.Template {
	return template.Must(template.New("").Option("missingkey=error").Funcs(templateFuncs).ParseFS(embeddedFiles, "templates/*.html"))
})

// loadAssets returns the assets by file name, with all style sheets concatenated as console.css.
var loadAssets = sync.OnceValue(func() map[string][]byte {
	assets := map[string][]byte{}
	paths, _ := fs.Glob(embeddedFiles, "assets/*") // Glob and ReadFile cannot fail on embedded files
	for _, file := range paths {
		content, _ := embeddedFiles.ReadFile(file)
		name := path.Base(file)
		if path.Ext(name) == ".css" {
			name = "console.css"
		}
		assets[name] = append(assets[name], content...)
	}
	return assets
})

// getAssetVersion returns a hash of all assets. Asset URLs contain it, so that browsers can cache them indefinitely.
var getAssetVersion = sync.OnceValue(func() string {
	return fmt.Sprintf("%.6x", sha256.Sum256(fmt.Appendf(nil, "%s", loadAssets())))
})

func serveAsset(r *route.Request) error {
	name := r.Gin.Param("name")
	content, found := loadAssets()[name]
	if !found {
		return apierror.NotFound("Asset")
	}
	if r.Gin.Query("v") == getAssetVersion() {
		r.Gin.Header("Cache-Control", "public, max-age=31536000, immutable")
	}
	r.Gin.Data(http.StatusOK, mime.TypeByExtension(path.Ext(name)), content)
	return nil
}
