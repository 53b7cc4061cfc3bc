from django.urls import path
from rest_framework.viewsets import ViewSetMixin

from core.models import Role
from core.web.pages import singleton_page
from planner.models import PlanningRules
from planner.plans import api, views
from planner.plans.forms import PlanningRulesForm
from planner.plans.rent_limits import planning_rules_save

rules = singleton_page(
    PlanningRules,
    PlanningRulesForm,
    role=Role.PLANNER,
    about="Amounts are in your currency. A change makes a new plan. "
    "Only an admin can raise or remove a rent limit that an admin has set.",
    save=planning_rules_save,
    template="planner/planning_rules.html",
)

VIEWSETS: dict[str, type[ViewSetMixin]] = {"plans": api.PlanViewSet}
API_ROUTES = [path("rules/", api.PlanningRulesView.route())]

urlpatterns = [
    path("plans/", views.plan_list, name="plan-list"),
    path("plans/status/", views.status, name="planning-status"),
    path("plans/replan/", views.replan, name="replan"),
    path("plans/stop/", views.stop_search, name="stop-search"),
    path("plans/<id:pk>/", views.plan_page, name="plan"),
    path("plans/<id:pk>/publish/", views.publish, name="plan-publish"),
    path("plans/<id:pk>/discard/", views.discard, name="plan-discard"),
    path("settings/rules/", rules, name="planning-rules"),
]
