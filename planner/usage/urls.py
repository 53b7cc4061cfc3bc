from django.urls import path
from django.views.generic import RedirectView
from rest_framework.viewsets import ViewSetMixin

VIEWSETS: dict[str, type[ViewSetMixin]] = {}
urlpatterns = [path("efficiency/", RedirectView.as_view(url="/"), name="efficiency")]
