from django.urls import path

from core.models import Role
from core.web.pages import singleton_page
from planner.forms import PlanningRulesForm
from planner.models import PlanningRules
from planner.views import clusters, commitments, days, do_next, jobs, plans, replays, runs, what_ifs

rules = singleton_page(
    PlanningRules,
    PlanningRulesForm,
    role=Role.PLANNER,
    about="Amounts are in your currency. A change makes a new plan.",
)

urlpatterns = [
    path("", days.daily_plan, name="daily-plan"),
    path("plan.csv", days.daily_csv, name="daily-csv"),
    path("fleet/", days.fleet_map, name="fleet-map"),
    path("fleet/clusters/<id:pk>/state/", clusters.cluster_page, name="cluster"),
    path("fleet/clusters/<id:pk>/sync/", clusters.sync_now, name="cluster-sync"),
    path("fleet/clusters/set-up/<slug:kind>/", clusters.setup_file, name="cluster-set-up"),
    path("jobs/<id:pk>/launch/<slug:kind>/", clusters.launch_file, name="job-launch"),
    path("plans/reality/", clusters.adherence_page, name="adherence"),
    path("replays/", replays.replay_list, name="replay-list"),
    path("replays/<id:pk>/", replays.replay_page, name="replay"),
    path("replays/<id:pk>/delete/", replays.replay_delete, name="replay-delete"),
    path("jobs/", jobs.job_list, name="job-list"),
    path("jobs/add/", jobs.job_form, name="job-add"),
    path("jobs/preview/", jobs.job_preview, name="job-preview"),
    path("jobs/<id:pk>/", jobs.job_page, name="job"),
    path("jobs/<id:pk>/edit/", jobs.job_form, name="job-edit"),
    path("jobs/<id:pk>/preview/", jobs.job_preview, name="job-preview"),
    path("jobs/<id:pk>/cancel/", jobs.job_cancel, name="job-cancel"),
    path("jobs/<id:pk>/report/", jobs.job_report, name="job-report"),
    path("jobs/<id:pk>/pin/", jobs.job_pin, name="job-pin"),
    path("jobs/<id:pk>/approve/", jobs.job_approve, name="job-approve"),
    path("jobs/<id:pk>/proposal/", jobs.job_proposal, name="job-proposal"),
    path("runs/", runs.run_list, name="run-list"),
    path("runs/review/", runs.review, name="run-review"),
    path("do-next/", do_next.do_next, name="do-next"),
    path("do-next/feed/", do_next.new_feed, name="new-feed"),
    path("do-next/feed/<slug:secret>.ics", do_next.feed, name="feed"),
    path("do-next/<slug:key>/", do_next.answer, name="chore-answer"),
    path("plans/", plans.plan_list, name="plan-list"),
    path("plans/status/", plans.status, name="planning-status"),
    path("plans/replan/", plans.replan, name="replan"),
    path("plans/stop/", plans.stop_search, name="stop-search"),
    path("plans/<id:pk>/", plans.plan_page, name="plan"),
    path("plans/<id:pk>/publish/", plans.publish, name="plan-publish"),
    path("plans/<id:pk>/discard/", plans.discard, name="plan-discard"),
    path("what-if/", what_ifs.what_if_list, name="what-if-list"),
    path("what-if/<id:pk>/", what_ifs.what_if_page, name="what-if"),
    path("what-if/<id:pk>/delete/", what_ifs.what_if_delete, name="what-if-delete"),
    path("prices/commitments/", commitments.commitment_list, name="commitment-list"),
    path("settings/rules/", rules, name="planning-rules"),
]
