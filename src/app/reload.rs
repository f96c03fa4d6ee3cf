//! Notices that the config or a key has changed, and takes it into use if it works.
//!
//! Files are compared by their bytes. No notification would survive a swapped link, a file that is
//! mounted on its own, and a rewrite in place alike.

use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::Signal;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::App;
use super::ports::Bound;
use crate::config::Config;
use crate::config::files::Snapshot;
use crate::monitor::preflight;
use crate::status::Time;

impl App {
    /// `running` is what the current config was made from.
    pub(super) async fn follow_files(&self, mut running: Snapshot, mut hang_up: Signal) {
        let mut watched = running.clone();
        loop {
            let mut asked = timeout(POLL, hang_up.recv()).await.is_ok();
            if self.check_mounts(&running).await {
                // At once, since the reload may be refused.
                self.ports.open(&self.cluster.config(), Bound::default());
                asked = true;
            }
            let mut now = read_again(&watched).await;
            // A refusal may have had a cause that is not in the files, such as a port.
            if now == watched && !asked && self.config_status.borrow().error.is_none() {
                self.follow_client_ca(&now);
                continue;
            }
            // Half of a file can be valid, and lack a backend or a CA.
            while now != watched {
                sleep(STILL).await;
                (watched, now) = (now.clone(), read_again(&now).await);
            }

            let (config, used) = self.load(now.clone()).await;
            let outcome = async { self.apply(config?, &used, &mut running).await }.await;
            watched = used.or(&running);
            if outcome.is_err()
                && let Some(path) = &self.options.flags.config
            {
                // A mistake in the config must not keep certificates from rotating.
                let (config, used) = self.load(running.only(path).or(&now)).await;
                if let Some(config) = config.ok().filter(|_| used != running) {
                    let _ = self.apply(config, &used, &mut running).await;
                }
            }
            self.follow_client_ca(&now);
            self.report(outcome.err());
        }
    }

    async fn load(&self, files: Snapshot) -> (Result<Config, String>, Snapshot) {
        let flags = self.options.flags.clone();
        match spawn_blocking(move || Config::load_from(&flags, files)).await {
            Ok((config, used)) => (config.map_err(|error| error.to_string()), used),
            Err(panicked) => (Err(panicked.to_string()), Snapshot::default()),
        }
    }

    async fn apply(
        &self,
        mut config: Config,
        files: &Snapshot,
        running: &mut Snapshot,
    ) -> Result<(), String> {
        if self.cannot_see_client_ca(&config) {
            config = config.without_client_ca();
        }
        let old = self.cluster.config();
        // Clients of a listener that has gone still need its keys.
        let has_http_clients = || {
            self.shards
                .main
                .http_proxies()
                .iter()
                .any(|it| it.shared.totals.http_clients.count() > 0)
        };
        let loses_keys = !config.keys.is_front_proxy() && old.keys.is_front_proxy();
        let passed = preflight::check(self.cluster, &config).await?;
        let bound = self.ports.bind(&config).map_err(|error| error.to_string())?;

        if loses_keys && has_http_clients() {
            config.keys = config.keys.with_http_of(&old.keys).into();
            config.header_names = old.header_names.clone();
        } else {
            passed.hold_back_the_rest(self.cluster);
        }
        let has_new_keys = config.keys != old.keys;
        if !has_new_keys {
            config.keys = old.keys.clone();
        }
        if let Some(threads) = self.pending_threads(&config).filter(|&new| new != old.threads) {
            tracing::warn!(threads, "the number of threads changes only at a restart");
        }
        let config = Arc::new(config);
        self.logger.configure(&config.log);
        self.cluster.configure(config.clone());
        self.ports.open(&config, bound);
        if has_new_keys {
            self.shards.ask(|shard| shard.http_proxies().map(|it| it.pool.drain_all())).await;
        }
        self.announce(files);
        *running = files.clone();
        self.config_status.borrow_mut().loaded = Time::now();
        tracing::info!("configuration reloaded");
        Ok(())
    }

    fn report(&self, error: Option<String>) {
        let known = &mut self.config_status.borrow_mut().error;
        if let Some(why) = error.as_ref().filter(|_| *known != error) {
            tracing::error!(why, "cannot reload; the old configuration stays");
        }
        *known = error;
    }
}

pub(super) async fn read_again(files: &Snapshot) -> Snapshot {
    let copy = files.clone();
    spawn_blocking(move || copy.read_again()).await.unwrap_or_else(|_| files.clone())
}

const POLL: Duration = Duration::from_secs(2);
const STILL: Duration = Duration::from_millis(200);
