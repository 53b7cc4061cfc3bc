def test_work_is_shown_in_hours_of_the_jobs_or_the_fleets_gpu_type(company):
    company.add_pool(company.north, "A100", 64)
    job, browser = company.submit("experiment", 100, 20), company.browser(company.planner)
    for path in (f"/jobs/{job.pk}/", "/teams/", f"/teams/{company.language.pk}/"):
        assert "2,000 H100 hours" in browser.get(path).text
    company.add_pool(company.north, "H200", 256)
    assert "H200 hours" in browser.get("/teams/").text
    assert "2,000 H100 hours" in browser.get(f"/jobs/{job.pk}/").text
