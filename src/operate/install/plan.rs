//! Works out what a node should have, from the flags, the last install and the node itself.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use super::config_file::ConfigFile;
use super::deploy::Placement;
use super::record::Record;
use super::replaced::Replaced;
use super::seeds::fill_backends;
use super::server_ca;
use crate::config::Mode;
use crate::config::address::{BackendAddress, ListenAddress};
use crate::net::host;
use crate::operate::apiserver_flags::{self, Mismatch};
use crate::operate::node::component::{Component, listener_of};
use crate::operate::node::pod::Pod;
use crate::operate::node::program::Binary;
use crate::operate::node::repoint::Target;
use crate::operate::node::unit::Unit;
use crate::operate::node::{Apiserver, Node, absolute, sandbox_image};
use crate::operate::{Outcome, fingerprint};

/// Each one stays as it was installed, unless it is given.
#[derive(clap::Args)]
pub struct Choices {
    #[command(flatten)]
    pub node: Node,
    /// apilane's image [default: none; this binary is mounted into the node's sandbox image]
    #[arg(long, value_name = "REF", value_parser = image_name, conflicts_with = "kubelet")]
    image: Option<String>,
    /// Go back from an image to this binary
    #[arg(long, conflicts_with = "image")]
    no_image: bool,
    /// The node's sandbox (pause) image [default: as the container runtime has it]
    #[arg(long, value_name = "REF", value_parser = image_name)]
    sandbox_image: Option<String>,
    /// Where to keep the copy of this binary, in a folder apilane.d [default: /usr/local/bin]
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    bin_dir: Option<PathBuf>,
    /// Whether TLS passes through (tcp) or ends here (http) [default: http on a control-plane node, tcp on a worker]
    #[arg(long)]
    mode: Option<Mode>,
    /// An apiserver that always stays a backend; repeatable [default: found]
    #[arg(long, value_name = "HOST:PORT")]
    backend: Vec<BackendAddress>,
    /// Add a listener; repeatable. The components get the first on loopback [default: 127.0.0.1:6445]
    #[arg(long, value_name = "IP:PORT", value_parser = fixed_address)]
    listen: Vec<SocketAddr>,
    /// Take the --listen addresses over from this static pod, which uninstall brings back
    #[arg(long, value_name = "MANIFEST", requires_all = ["listen", "kubelet"])]
    replace: Option<PathBuf>,
    /// Repoint the kubelet too, and run apilane as a systemd unit; needed on a worker
    #[arg(long)]
    pub kubelet: bool,
    /// Also take the apiserver's port, to protect pods, kubelets and outside clients
    #[arg(long)]
    intercept: bool,
    /// Give the apiserver's port back
    #[arg(long, conflicts_with = "intercept")]
    no_intercept: bool,
}

/// All that a node should have after an install.
pub struct Plan {
    pub node: Node,
    pub config: ConfigFile,
    pub record: Record,
    pub components: Vec<Component>,
    /// `None` with an image.
    pub binary: Option<Binary>,
    pub apiserver: Option<Apiserver>,
    pub warnings: Vec<String>,
    /// The differences from the apiserver's flags that rule the install out.
    pub faults: Vec<String>,
    runner: Runner,
}

/// What runs the proxy on a node.
enum Runner {
    Pod(Pod),
    Unit(Unit),
}

impl Plan {
    pub async fn make(choices: &Choices) -> Outcome<Self> {
        let (node, apiserver) = (choices.node.clone(), choices.node.apiserver()?);
        let mut record = Record::load(&node)?.unwrap_or_default();
        let mut config = ConfigFile::open(node.config())?;
        config.check()?;
        record.replaced.iter().for_each(|replaced| config.stop_avoiding(&replaced.listeners));
        let is_ours = config.saved.is_none()
            || record.config_fingerprint == Some(fingerprint(config.text().as_bytes()));
        if !choices.listen.is_empty() {
            config.add_listeners(&choices.listen);
            config.drop_own_fallbacks();
        }
        if let Some(given) = &choices.replace {
            let taken = Vec::from_iter(choices.listen.iter().copied().map(host::reachable_at));
            record.replaced = Some(Replaced::new(&node, given, &taken, record.replaced.take())?);
        }
        let mut components = Component::all(&node);
        // One that was repointed by hand must not come to depend on a pod of its own either.
        let ours = [config.listeners(), record.listeners.clone()].concat();
        let uses_proxy = |it: &Component| matches!(it.points_at(&ours), Ok(Some(_)));
        record.kubelet |=
            choices.kubelet || components.iter().any(|it| it.is_kubelet() && uses_proxy(it));
        record.image =
            choices.image.clone().or(record.image).filter(|_| !choices.no_image && !record.kubelet);
        record.sandbox_image = choices.sandbox_image.clone().or(record.sandbox_image);
        choices.bin_dir.iter().for_each(|bin_dir| record.set_bin_dir(bin_dir.clone()));
        let programs = record.program_folders(&node).remove(0);
        if record.kubelet && choices.image.is_some() {
            return Err(
                "the kubelet uses apilane here, so it runs as a unit and needs no --image".into()
            );
        }
        components.retain(|component| record.kubelet || !component.is_kubelet());

        let is_worker = apiserver.is_none() && record.kubelet;
        let usual = if is_worker || config.faces_the_network() { Mode::Tcp } else { Mode::Http };
        config.set_mode(choices.mode.or(config.mode()).unwrap_or(usual));
        if let Some(kubelet) = components.iter().find(|component| component.is_kubelet())
            && !config.terminates()
        {
            // For discovery, and for probes where anonymous requests are refused.
            config.fill("kubeconfig", kubelet.kubeconfig.display().to_string());
        }
        fill_backends(&choices.backend, &mut config, apiserver.as_ref(), &components).await?;
        config.fill("state_dir", node.state().display().to_string());
        // Before `kubeadm join` there is no CA, and kubeadm would refuse a node that had one.
        let is_unjoined = is_worker && components.is_empty();
        if config.terminates() || !config.has("kubeconfig") && !is_unjoined {
            server_ca::fill(&node, apiserver.as_ref(), &components, &mut config);
            config.fill_keys(apiserver.as_ref(), &node.folder().join("pki"));
        }
        let intercepts = choices.intercept || config.has("intercept") && !choices.no_intercept;
        if intercepts && !config.terminates() {
            return Err(NEEDS_HTTP.to_owned());
        }
        let removed = if intercepts { vec![] } else { config.intercept_settings() };
        config.set_intercept(intercepts);
        if let Some(apiserver) = apiserver.as_ref().filter(|_| config.terminates()) {
            apiserver_flags::copy(apiserver, &mut config, &mut record.copied, is_ours);
        }
        config.fill_listener();
        let listener = config.listener()?;
        record.listeners.extend(Some(listener).filter(|it| !record.listeners.contains(it)));
        check_state_dir(&node, &config, &programs)?;
        record.config_fingerprint = is_ours.then(|| fingerprint(config.text().as_bytes()));

        let (mut warnings, mut faults) = (Vec::new(), Vec::new());
        warnings.extend(apiserver.as_ref().and_then(Apiserver::address_warning));
        if !removed.is_empty() {
            warnings.push(format!(
                "[intercept] is removed, and with it {}: set that again after the next --intercept",
                removed.join(", ")
            ));
        }
        let lacks_uids = |it: &Apiserver| it.list("requestheader-uid-headers").is_empty();
        if choices.intercept && apiserver.as_ref().is_some_and(lacks_uids) {
            warnings.push(LOSES_UIDS.to_owned());
        }
        if let Ok(loaded) = config.load().0 {
            let found =
                apiserver.iter().flat_map(|apiserver| apiserver_flags::compare(apiserver, &loaded));
            let link = apiserver_flags::linked_client_ca(&loaded.keys).filter(|_| !record.kubelet);
            for Mismatch { is_fault, message, remedy, .. } in found.chain(link) {
                let list = if is_fault { &mut faults } else { &mut warnings };
                list.push(format!("{message}: {remedy}"));
            }
        }
        let binary = record.image.is_none().then(|| Binary::own(&programs)).transpose()?;
        let program =
            binary.as_ref().map_or(PathBuf::from("/apilane"), |binary| binary.path.clone());
        let (admin, state) = (config.admin_as_bound()?, config.state_dir());
        let runner = if record.kubelet {
            let folder = node.folder().to_owned();
            Runner::Unit(Unit { program, config: node.config(), admin, state, folder, intercepts })
        } else {
            let mut files = mounted_files(&node, &config, &components)?;
            files.extend(
                binary.iter().map(|it| it.path.clone()).filter(|it| !it.starts_with(node.home())),
            );
            Runner::Pod(Pod {
                image: image(&node, &record, apiserver.as_ref(), &mut warnings)?,
                libraries: binary.as_ref().map(|_| Binary::libraries()).unwrap_or_default(),
                program,
                config: node.config(),
                admin,
                state,
                files,
                intercepted_nodes: config.intercepted_nodes(),
            })
        };
        Ok(Self { node, config, record, components, binary, apiserver, warnings, faults, runner })
    }

    /// Every address at which a component may find the proxy.
    pub fn listeners(&self) -> Vec<SocketAddr> {
        [self.config.listeners(), self.record.listeners.clone()].concat()
    }

    /// What a component's kubeconfig should have. A `server` that already leads there keeps its
    /// spelling, which the tool that wrote it may insist on.
    pub fn target(&self, component: &Component) -> Outcome<Target> {
        let (now, usual) = (component.target()?, self.config.target()?);
        Ok(match listener_of(&now, &[self.config.listener()?]) {
            Some(_) => Target { server: now.server, ..usual },
            None => usual,
        })
    }

    pub fn placement(&self) -> Placement {
        Placement { is_unit: matches!(self.runner, Runner::Unit(_)), is_next: false }
    }

    /// The manifest or unit. Its instance is named after all else that it says.
    pub fn render(&self, placement: Placement) -> String {
        let render = |instance: &str| match &self.runner {
            Runner::Pod(pod) => pod.render(placement.name(), instance),
            Runner::Unit(unit) => unit.render(instance),
        };
        let remounts = Some(self.record.remounts).filter(|&count| count > 0);
        let unnamed = render(&remounts.map(|count| count.to_string()).unwrap_or_default());
        render(&format!("{}-{}", placement.name(), fingerprint(unnamed.as_bytes())))
    }
}

fn image(
    node: &Node,
    record: &Record,
    apiserver: Option<&Apiserver>,
    warnings: &mut Vec<String>,
) -> Outcome<String> {
    let guess = || {
        let image = sandbox_image::guess(apiserver?)?;
        warnings.push(format!(
            "the kubelet's container runtime did not name its sandbox image, so {image} is a guess: see --sandbox-image"
        ));
        Some(image)
    };
    let named = record.image.clone().or(record.sandbox_image.clone());
    named.or_else(|| sandbox_image::find(node)).or_else(guess).ok_or_else(|| {
        "cannot tell this node's sandbox image: give --sandbox-image, or --image".to_owned()
    })
}

/// Those that the config needs from outside its own folder.
fn mounted_files(node: &Node, config: &ConfigFile, edited: &[Component]) -> Outcome<Vec<PathBuf>> {
    let mut files = config.key_files();
    files.extend(config.load().1.paths());
    files.retain(|file| !file.starts_with(node.home()));
    files.sort();
    files.dedup();
    if let Some(component) = edited.iter().find(|it| files.contains(&it.kubeconfig)) {
        return Err(format!(
            "install replaces {}, and the pod's mount would not follow: give `kubeconfig` a file of its own",
            component.kubeconfig.display()
        ));
    }
    let ca_key = std::fs::read_to_string(node.folder().join("pki/ca.key")).unwrap_or_default();
    let holds_it = |file: &&PathBuf| {
        std::fs::read_to_string(file).is_ok_and(|text| text.contains(ca_key.trim()))
    };
    match files.iter().find(holds_it).filter(|_| !ca_key.trim().is_empty()) {
        Some(file) => Err(format!(
            "{} holds the CA's key, which the pod must never have: name a file without it",
            file.display()
        )),
        None => Ok(files),
    }
}

/// The proxy may write there.
fn check_state_dir(node: &Node, config: &ConfigFile, programs: &Path) -> Outcome {
    let Some(state) = config.state_dir().map(|state| resolve(&state)) else { return Ok(()) };
    let guarded =
        [programs.to_owned(), node.programs(), node.manifests(), node.folder().join("pki")];
    let overlaps = |folder: PathBuf| folder.starts_with(&state) || state.starts_with(&folder);
    let holds_config = resolve(&node.home()).starts_with(&state);
    match holds_config || guarded.iter().any(|folder| overlaps(resolve(folder))) {
        true => Err(format!(
            "state_dir {} is among files that the proxy must not write: give it a folder of its own",
            state.display()
        )),
        false => Ok(()),
    }
}

/// Follows links and `..` as far as the path exists.
fn resolve(path: &Path) -> PathBuf {
    let from = |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(from).unwrap_or(path.to_owned())
}

fn fixed_address(text: &str) -> Outcome<SocketAddr> {
    let ListenAddress(address) = text.parse()?;
    (address.port() != 0).then_some(address).ok_or_else(|| "give it a fixed port".to_owned())
}

fn image_name(text: &str) -> Outcome<String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c);
    match !text.is_empty() && text.chars().all(is_allowed) {
        true => Ok(text.to_owned()),
        false => Err("write an image's name, such as localhost/apilane:0.1.0".to_owned()),
    }
}

const NEEDS_HTTP: &str = "interception needs http mode, which is for control-plane nodes: give \
    --mode http there, or --no-intercept";
const LOSES_UIDS: &str = "a client certificate that has a UID loses it when it is intercepted: if \
    you issue such certificates, give the apiservers --requestheader-uid-headers=X-Remote-Uid";
