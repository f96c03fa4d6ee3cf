use base64::prelude::{BASE64_STANDARD, Engine};
use tempfile::TempDir;

use super::*;

struct Folder(TempDir);

impl Folder {
    /// With a certificate and its key, as `pair.crt` and `pair.key`.
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        let pair = rcgen::generate_simple_self_signed(["kubernetes".to_owned()]).unwrap();
        folder.write("pair.crt", &pair.cert.pem());
        folder.write("pair.key", &pair.signing_key.serialize_pem());
        folder
    }

    fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.0.path().join(name);
        std::fs::write(&path, text).unwrap();
        path
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn load(&self, toml: &str, flags: Flags) -> Result<Config, String> {
        let config = Some(self.write("a.toml", toml));
        let prefix = format!("{}/", self.0.path().display());
        Config::load(&Flags { config, ..flags })
            .map_err(|error| error.to_string().replace(&prefix, ""))
    }

    fn with_kubeconfig(&self, text: &str) -> Result<Config, String> {
        self.write("kubeconfig", text);
        self.load("kubeconfig = 'kubeconfig'", Flags::default())
    }
}

fn backends(config: &Config) -> Vec<String> {
    config.backends.iter().map(ToString::to_string).collect()
}

fn kubeconfig(server: &str, user: &str) -> String {
    format!(
        "current-context: b\n\
         contexts: [{{name: a, context: {{cluster: none}}}}, {{name: b, context: {{cluster: c, user: u}}}}]\n\
         clusters:\n- name: c\n  cluster: {{server: '{server}', certificate-authority: pair.crt}}\n\
         users:\n- name: u\n  user: {{{user}}}\n"
    )
}

fn as_windows_saves_it(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}

#[test]
fn flags_override_the_file() {
    let toml = "backends = ['a', 'https://A:6443', 'b']\n[[listener]]\naddress = '127.0.0.1:1'\nmode = 'http'";
    let tcp = || Flags { mode: Some(Mode::Tcp), ..Flags::default() };
    let config = Folder::new().load(toml, tcp()).unwrap();
    assert_eq!(backends(&config), ["a:6443", "b:6443"]);
    assert_eq!(
        (config.listeners[0].address.value.port(), config.listeners[0].mode),
        (1, Mode::Tcp)
    );

    let flags = Flags {
        backend: vec!["c".parse().unwrap()],
        listen: vec!["localhost:2".parse().unwrap()],
        ..tcp()
    };
    let config = Folder::new().load(toml, flags).unwrap();
    assert_eq!(backends(&config), ["c:6443"]);
    assert_eq!(Vec::from_iter(config.listeners.iter().map(|at| at.address.value.port())), [2]);
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (lines, expected) in [
        ("bakends = []", "a.toml:2: unknown field `bakends`"),
        ("[health]\ninterval = 5", "a.toml:3: this needs quotes"),
        ("[health]\ninterval = '0s'", "a.toml:3: \"0s\" will not do"),
        ("[health]\nhold = '99999999years'", "a.toml:3: \"99999999years\" will not do"),
        ("[failover]\nmin_version = 1.34", "a.toml:3: this needs quotes"),
        (
            "[identity]\ngroup_headers = ['G']",
            "a.toml:3: username_headers and group_headers go together",
        ),
        ("[identity]\ngroup = \"a\\nb\"", "a.toml:3: \"a\\nb\" will not do"),
        (
            "[listener]",
            "a.toml:2: invalid type: map, expected a sequence: write the heading in double",
        ),
        ("local_backend = 'z'", "a.toml:2: \"z\" is not among the backends"),
        ("admin = '0.0.0.0:6445'", "a.toml:2: 0.0.0.0:6445 is already taken"),
        ("[tls]\nca = 'pair.key'", "a.toml:3: pair.key holds no PEM certificate"),
        ("[tls]\nmin_version = 'TLS1.3'", "a.toml:3: \"TLS1.3\" will not do"),
        ("[tls]\ncipher_suites = ['AES128-SHA']", "a.toml:3: \"AES128-SHA\" will not do"),
        ("[intercept]", "a.toml:2: [intercept] needs http mode"),
        (
            "intercept = true",
            "a.toml:2: invalid type: boolean `true`, expected struct Intercept: write it as a heading",
        ),
        (
            "[intercept]\nport = 0",
            "a.toml:3: invalid value: integer `0`, expected a nonzero u16: write a port",
        ),
        (
            "mode = 'http'\n[intercept]\nport = 6445",
            "a.toml:3: intercept.port is one of apilane's own",
        ),
        (
            "mode = 'http'\nlocal_backend = 'none'\n[intercept]",
            "a.toml:4: [intercept] needs a local apiserver",
        ),
        ("[tls]\nca = 'none'", "a.toml:3: cannot read none"),
    ] {
        let error = Folder::new()
            .load(&format!("backends = ['a']\n{lines}"), Flags::default())
            .err()
            .unwrap();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_top_level_key_in_a_table_is_told_where_it_belongs() {
    for (lines, is_top_level) in [
        ("[intercept]\nthreads = 4", true),
        ("[[listener]]\nadmin = '[::1]:1'", true),
        ("health.threads = 2", true),
        ("[discovery.limits]", true),
        ("[discovery.intercept]", true),
        ("[intercept]\nthread = 4", false),
        ("thread = 4", false),
    ] {
        let error = Folder::new().load(lines, Flags::default()).err().unwrap();
        assert!(error.contains("unknown field") && error.contains("expected"), "{error}");
        assert_eq!(error.contains("belongs at the top level"), is_top_level, "{error}");
    }
}

#[test]
fn there_may_be_64_backends() {
    let load = |count| {
        let names = Vec::from_iter((0..count).map(|number| format!("a{number}")));
        Folder::new().load(&format!("backends = {names:?}"), Flags::default())
    };
    assert_eq!(load(64).unwrap().backends.len(), 64);
    assert!(load(65).err().unwrap().contains("list at most 64"));
}

#[test]
fn files_saved_on_windows_read_the_same() {
    let folder = Folder::new();
    folder.write(
        "both.pem",
        &as_windows_saves_it(&(folder.read("pair.key") + &folder.read("pair.crt"))),
    );
    let user = "client-certificate: both.pem, client-key: both.pem";
    folder.write("kubeconfig", &as_windows_saves_it(&kubeconfig("https://b:1", user)));
    let toml = as_windows_saves_it("backends = ['a']\nkubeconfig = 'kubeconfig'\n");
    let config = folder.load(&toml, Flags::default()).unwrap();
    assert_eq!(backends(&config), ["a:6443", "b:1"]);
    assert!(config.keys.own.clone().unwrap().certificate.is_some());
}

#[test]
fn a_kubeconfig_may_be_json_with_everything_embedded() {
    let folder = Folder::new();
    let text = serde_json::json!({
        "contexts": [{"name": "only", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {
            "server": "https://a", "certificate-authority-data": BASE64_STANDARD.encode(folder.read("pair.crt")),
        }}],
        "users": [{"name": "u", "user": {"token": "t", "client-key": ""}}],
    });
    let config = folder.with_kubeconfig(&format!("{text:#}")).unwrap();
    assert_eq!(backends(&config), ["a:443"]);
    assert_eq!(config.keys.own.clone().unwrap().authorization.unwrap(), "Bearer t");
}

#[test]
fn a_kubeconfig_that_will_not_do_is_refused_without_its_secrets() {
    for (server, user, expected) in [
        ("https://a:1", "exec: {command: secret}", "`exec` credentials are not supported"),
        ("https://a:1", "auth-provider: {name: secret}", "`auth-provider` credentials are not"),
        ("https://a:1", "username: a, password: secret", "`password` credentials are not"),
        ("https://a:1", "token: [secret", "this is not a kubeconfig"),
        ("https://a:1", "client-key-data: secret!", "client-key-data is not base64"),
        ("https://127.0.0.1:6445", "token: secret", "the kubeconfig points at apilane itself"),
    ] {
        let error = Folder::new().with_kubeconfig(&kubeconfig(server, user)).err().unwrap();
        assert!(error.contains(expected) && !error.contains("secret"), "{error}");
    }
}

#[test]
fn there_is_one_thread_unless_it_intercepts_or_is_told_otherwise() {
    let folder = Folder::new();
    let threads = |line| folder.load(&format!("backends = ['a']\n{line}"), Flags::default());
    assert_eq!(["", "threads = 64"].map(|line| threads(line).unwrap().threads), [1, 64]);
    assert!((2..=8).contains(&default_threads(true)));
    for wrong in ["threads = 0", "threads = 65", "threads = '2'", "threads = 1.5"] {
        let error = threads(wrong).err().unwrap();
        assert!(error.starts_with("a.toml:2") && error.contains("from 1 to 64"), "{error}");
    }
}
