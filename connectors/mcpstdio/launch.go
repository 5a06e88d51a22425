package mcpstdio

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"

	"toolgate/connectors"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/platform/sandbox"
)

// launchSpec contains the parameters for starting a process, including plaintext secrets.
type launchSpec struct {
	connectionID, identityID ids.UUID
	sessionKey               string // empty for discovery and for sessionScope shared

	homeName string // the name of HOME within the identity's directory

	template    connectors.Template
	sandboxJSON string // template.Sandbox, encoded once instead of in each computeDigest
	env         []string
	secretKeys  []string // the keys in env whose values are secrets
	secrets     []string

	elicitationModes mcpproto.ElicitationModes // declared in the handshake
	omitsApps        bool                      // see connectors.Credential
}

// newLaunchSpec returns the launchSpec for the credential's identity and caller. PATH is the only variable inherited from Toolgate's environment.
func (u *upstream) newLaunchSpec(credential connectors.Credential) launchSpec {
	spec := launchSpec{
		connectionID: u.connectionID, identityID: credential.IdentityID, sessionKey: u.GetSessionOwner(credential).GetSessionKey(),
		template: u.template, sandboxJSON: u.sandboxJSON, env: []string{"PATH=" + os.Getenv("PATH")}, secrets: credential.Secrets,
		elicitationModes: u.GetDeclaredModes(credential), omitsApps: credential.OmitsApps,
	}
	switch {
	case u.IsShared():
		spec.homeName = sharedHome
	case spec.sessionKey == "":
		spec.homeName = discoveryHome
	default:
		spec.homeName = formatHomeName(credential.Caller)
	}
	for _, key := range u.template.EnvKeys {
		if secret, ok := credential.Env[key]; ok {
			spec.env, spec.secretKeys = append(spec.env, key+"="+secret), append(spec.secretKeys, key)
		} else if setting, ok := u.Env[key]; ok {
			spec.env = append(spec.env, key+"="+setting)
		}
	}
	return spec
}

// computeDigest hashes every parameter whose change requires a restart, such as a rotated secret.
func (spec launchSpec) computeDigest() [sha256.Size]byte {
	t := spec.template
	return sha256.Sum256(fmt.Appendf(nil, "%q %q %q %q %q %q", spec.homeName, t.Command, t.Args, t.Cwd, spec.sandboxJSON, spec.env))
}

// Sandbox is a worker's configuration for confining its stdio servers.
type Sandbox struct {
	// Protection must cover Dirs.Root, so that no server can access another's directories.
	Protection sandbox.Protection
	Dirs       PrivateDirs
}

// BuildPolicy returns the policy of a template's processes on this host, without their private directories.
func (s Sandbox) BuildPolicy(template connectors.Template) sandbox.Policy {
	policy := sandbox.Policy{Grants: buildGrants(template), Protection: s.Protection}
	policy.PrivateFiles = s.Dirs.readPrivateFiles()
	return policy
}

// buildCommand returns the server's command. Unless the template's sandbox is off, it also returns directories that the caller must close.
func (s Sandbox) buildCommand(spec launchSpec) (*exec.Cmd, *processDirs, error) {
	template := spec.template
	if template.Cwd != "" {
		if info, err := os.Stat(template.Cwd); err != nil || !info.IsDir() {
			return nil, nil, fmt.Errorf("cwd %q is not a directory on this worker", template.Cwd)
		}
	}
	if template.Sandbox.Off {
		cmd := exec.Command(template.Command, template.Args...)
		cmd.Env, cmd.Dir = spec.env, cmp.Or(template.Cwd, "/")
		return cmd, nil, cmd.Err
	}
	dirs, err := s.Dirs.createProcessDirs(spec)
	if err != nil {
		return nil, nil, fmt.Errorf("create its HOME in the data directory (--data): %w", err)
	}
	if err := s.Dirs.recordPrivateFiles(sandbox.ListPrivateConfigFiles()); err != nil {
		return nil, nil, errors.Join(err, dirs.close())
	}
	policy := s.BuildPolicy(template)
	policy.PrivateDirs = []string{dirs.home, dirs.temp}
	cmd, err := sandbox.Command(policy, template.Command, template.Args, slices.Concat([]string{"HOME=" + dirs.home, "TMPDIR=" + dirs.temp}, spec.env))
	if errors.Is(err, sandbox.ErrUnsupported) {
		err = fmt.Errorf(`%w. Alternatively, an instance admin can approve the template with "sandbox": "off"`, err)
	}
	if err != nil {
		return nil, nil, errors.Join(err, dirs.close())
	}
	cmd.Dir = cmp.Or(template.Cwd, dirs.home)
	return cmd, dirs, nil
}
