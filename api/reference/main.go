// Reference writes the route reference, docs/routes.md, to the path in its argument.
package main

import (
	"log"
	"os"

	"toolgate/api"
	"toolgate/api/openapi"
)

const introduction = "# Routes\n\n" +
	"<!-- Generated from the route table by `go generate ./api`. Do not edit. -->\n\n" +
	"A running server describes each route's parameters, request body and response at `/openapi.json`, in OpenAPI 3.1.\n" + `
| Permission | Meaning |
|---|---|
| public | Anyone |
| person | Any user with an API key or a browser session |
| member | An active member of the company. A viewer may only read. Many changes also require being the object's creator or an admin |
| tools:... | A member who holds that permission key. Owners and admins hold them all |
| instance admin | A user who administers this instance, and has the admin role in every company |
| agent | An agent key or a run token, limited to that agent's own objects |
| the lab's own | The Smoke Lab's mock OAuth provider authenticates the request. Toolgate's keys are not accepted |
| ... token | Only that kind of token. API keys are not accepted |

`

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: reference FILE")
	}
	page := append([]byte(introduction), openapi.BuildRouteReference(new(api.Server).ListRoutes())...)
	if err := os.WriteFile(os.Args[1], page, 0o644); err != nil {
		log.Fatal(err)
	}
}
