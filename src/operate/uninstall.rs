//! `apilane uninstall`. The components move first, and the proxy goes only when none needs it.

use std::net::SocketAddr;

use super::component::Component;
use super::config_file::ConfigFile;
use super::deploy::{Deployer, Slot};
use super::install::Care;
use super::journal::{self, Journal};
use super::node::Node;
use super::record::Record;
use super::repoint::Target;
use super::{Outcome, fingerprint, print, say};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    node: Node,
    #[command(flatten)]
    care: Care,
}

pub async fn uninstall(Options { node, care }: Options) -> Outcome {
    let _lock = (!care.dry_run).then(|| journal::lock(&node)).transpose()?;
    let (record, config) = (Record::load(&node)?, ConfigFile::open(node.config())?);
    let proxy = config.listener()?;
    let moves = moves(&node, record.as_ref(), proxy)?;
    let deployed = Slot::all().iter().any(|slot| slot.path(&node).exists());
    if record.is_none() && !deployed && moves.is_empty() {
        say("apilane is not installed");
        return if care.dry_run { Ok(()) } else { remove_leftovers(&node) };
    }
    if care.dry_run {
        return print::uninstall_diff(&node, &moves);
    }
    if !care.no_restart {
        check_way_back(&moves).await?;
    }

    let mut journal =
        Journal::new(Deployer { node: node.clone(), admin: config.admin()?, limit: care.timeout });
    for (component, target) in &moves {
        let moved = async {
            journal
                .move_component(component, &component.pointed_at(target)?, proxy, !care.no_restart)
                .await
        };
        if let Err(error) = moved.await {
            return Err(journal.roll_back(error).await);
        }
    }
    for (component, _) in &moves {
        if component.is_stale(proxy).await? {
            let name = component.name;
            say(format!(
                "{name} still uses apilane, which therefore stays: restart it, and run this again"
            ));
            return Ok(());
        }
    }
    for slot in Slot::all() {
        journal.deployer.remove(slot).await?;
    }

    let fingerprint = config.saved.as_ref().map(|text| fingerprint(text.as_bytes()));
    if record.is_some_and(|record| record.config_fingerprint == fingerprint) {
        journal::remove(&config.path)?;
    } else if config.saved.is_some() {
        say(format!("kept {}, which has your edits", config.path.display()));
    }
    journal::remove(&Record::path(&node))?;
    remove_leftovers(&node)?;
    say("apilane is uninstalled");
    Ok(())
}

pub fn remove_leftovers(node: &Node) -> Outcome {
    journal::remove(&node.programs())?;
    journal::remove(&node.state())?;
    // Only if it is empty.
    let _ = std::fs::remove_dir(node.home());
    Ok(())
}

/// Where each component that apilane has touched should point.
fn moves(
    node: &Node,
    record: Option<&Record>,
    proxy: SocketAddr,
) -> Outcome<Vec<(Component, Target)>> {
    let mut moves = Vec::new();
    for component in Component::all(node) {
        let original = record.and_then(|record| record.originals.get(component.file_name));
        // A file that we never touched need not even be one that we can read.
        let points_here = component
            .points_at(proxy)
            .or_else(|error| original.map_or(Ok(false), |_| Err(error)))?;
        let target = match (original, points_here) {
            (None, false) => continue,
            // kubeadm has made it anew, or an earlier uninstall got this far.
            (Some(_), false) => component.target()?,
            (Some(original), true) => original.clone(),
            (None, true) => {
                let local = node.apiserver()?.ok_or_else(|| {
                    let path = component.kubeconfig.display();
                    format!("{path} points at apilane, and nothing says where it did before: set its `server`")
                })?;
                Target { server: format!("https://{}", local.address()), ..component.target()? }
            }
        };
        moves.push((component, target));
    }
    Ok(moves)
}

async fn check_way_back(moves: &[(Component, Target)]) -> Outcome {
    for (component, Target { server, .. }) in moves {
        let (name, user) = (component.name, component.user(None)?);
        if let Err(why) = user.identity(&server.parse()?).await {
            return Err(format!(
                "{name} would not work without apilane ({why}): mend that first, or give \
                 --no-restart to change only the files\nNothing was changed."
            ));
        }
    }
    Ok(())
}
