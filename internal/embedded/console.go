package embedded

import (
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"io"
	"io/fs"
	"log"
	"net/http"
	"net/http/httptest"
	"regexp"

	"github.com/labstack/echo/v4"
	"github.com/temporalio/ui-server/v2/server/config"
	"github.com/temporalio/ui-server/v2/server/route"
	"github.com/temporalio/ui-server/v2/ui"

	"toolgate/internal/platform/temporalconn"
)

const consolePath = "/temporal"

var inlineScriptPattern = regexp.MustCompile(`(?s)<script>(.*?)</script>`)

// newConsole returns a handler for Temporal's web console. It bypasses the console's own server,
// so it adds the CSRF protection and the content security policy itself.
func newConsole(frontend string, cert *certificate) (http.Handler, error) {
	router, err := newConsoleRouter(frontend, cert)
	if err != nil {
		return nil, err
	}
	policy, err := buildContentSecurityPolicy(router)
	if err != nil {
		return nil, err
	}
	router.Use(func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c echo.Context) error {
			// The console would forward the caller's Toolgate credentials to Temporal.
			c.Request().Header.Del("Authorization")
			c.Request().Header.Del("Cookie")
			c.Response().Before(func() {
				header := c.Response().Header()
				header.Set("X-Content-Type-Options", "nosniff")
				header.Set("Referrer-Policy", "same-origin")
				if c.Path() != "/render" { // /render sets its own, stricter policy
					header.Set("Content-Security-Policy", policy)
				}
			})
			return next(c)
		}
	})
	return http.NewCrossOriginProtection().Handler(router), nil
}

func newConsoleRouter(frontend string, cert *certificate) (*echo.Echo, error) {
	// The library writes a message to the standard logger for each key that it loads, and for the missing policy.
	defer log.SetOutput(log.Writer())
	log.SetOutput(io.Discard)

	encode := base64.StdEncoding.EncodeToString
	provider, err := config.NewConfigProviderWithRefresh(&config.Config{
		TemporalGRPCAddress: frontend,
		TLS: config.TLS{
			CaData: encode(cert.certPEM), CertData: encode(cert.certPEM), KeyData: encode(cert.keyPEM),
			EnableHostVerification: true,
		},
		PublicPath:         consolePath,
		DefaultNamespace:   temporalconn.DefaultNamespace,
		DisableNewsFetch:   true,
		NotifyOnNewVersion: false,
	})
	if err != nil {
		return nil, err
	}
	assets, err := ui.Assets()
	if err != nil {
		return nil, err
	}
	if assets, err = fs.Sub(assets, "local"); err != nil {
		return nil, err
	}
	router := echo.New()
	router.Pre(route.PublicPath(consolePath))
	route.SetRenderRoute(router, "/")
	return router, errors.Join(route.SetAPIRoutes(router, provider, nil), route.SetUIRoutes(router, consolePath, assets, provider))
}

// buildContentSecurityPolicy returns a policy that allows the page's single inline script, and no cross-origin request.
func buildContentSecurityPolicy(router http.Handler) (string, error) {
	page := httptest.NewRecorder()
	router.ServeHTTP(page, httptest.NewRequest(http.MethodGet, consolePath+"/", nil))
	script := inlineScriptPattern.FindSubmatch(page.Body.Bytes())
	if script == nil {
		return "", errors.New("the index page has no inline script")
	}
	hash := sha256.Sum256(script[1])
	return "default-src 'self'; script-src 'self' 'sha256-" + base64.StdEncoding.EncodeToString(hash[:]) + "'; " +
		"style-src 'self' 'unsafe-inline'; img-src 'self' data:; font-src 'self' data:; " +
		"manifest-src data:; object-src 'none'; base-uri 'self'; form-action 'self'; frame-ancestors 'none'", nil
}
